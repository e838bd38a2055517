"""What programs that drive `megatron.core` by themselves need."""
