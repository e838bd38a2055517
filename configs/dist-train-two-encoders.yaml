# A ViT and a frozen audio encoder feed a MoE backbone, on 32 ranks.
# Pass --disable-bias-linear: from 0.16, Megatron refuses biases in experts under TP.
model_config:
  - name: vit
    world_size: 6
    args: {num_layers: 24, hidden_size: 1024, num_attention_heads: 16}
  - name: audio
    world_size: 2
    forward_only: true
  - name: gpt
    world_size: 24
    inputs: [vit, audio]
    tensor_model_parallel_size: 2
    pipeline_model_parallel_size: 2
    expert_model_parallel_size: 2
    args: {num_experts: 8, sequence_parallel: true}
    hccl:
      ep: {hccl_buffer_size: 400}
