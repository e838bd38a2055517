"""2D tensor parallelism and nd-matmul: Megatron builds its usual layers, and we cut them anew."""
