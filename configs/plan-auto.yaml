# For `mindspeed-ext plan --auto`: a 1.8B ViT feeds a 7B language model.
model_config:
  - name: vit
    args: {num_layers: 48, hidden_size: 1664, ffn_hidden_size: 8192, num_attention_heads: 16,
           seq_length: 1024, swiglu: false}
    cost:
      units: [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 2, 2, 4, 8, 16]  # the images of some samples
      output_mb: 2  # an image becomes 256 tokens of the language model
  - name: gpt
    args: {num_layers: 32, hidden_size: 4096, ffn_hidden_size: 11008, num_attention_heads: 32,
           seq_length: 4096, max_position_embeddings: 4096, swiglu: true}
    cost: {vocab_size: 32000}
