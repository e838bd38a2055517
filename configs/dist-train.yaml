# A ViT on two data-parallel ranks feeds a GPT on one.
model_config:
  - name: vit
    world_size: 2
  - name: gpt
    world_size: 1
