"""The parts of the sharded optimizer that need no Megatron."""
