"""Megatron, with each sub-model on its own ranks."""
