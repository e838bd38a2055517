"""High availability inside Megatron: its replicas, its optimizer and its training loop."""
