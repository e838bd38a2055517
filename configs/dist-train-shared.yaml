# On the same four ranks: a ViT as pure DP 4, and a GPT with TP 2 and PP 2.
model_config:
  - name: vit
    shares: gpt
    run_ahead: 2
  - name: gpt
    world_size: 4
    tensor_model_parallel_size: 2
    pipeline_model_parallel_size: 2
