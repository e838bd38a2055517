"""Context parallelism for Megatron's local layers."""
