"""Stock Megatron on the present device, without NVIDIA's libraries."""
