"""Megatron's process groups, with our ranks and our options."""
