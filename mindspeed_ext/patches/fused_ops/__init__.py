"""Route stock modules through the fused operators. Parameters and checkpoints stay stock."""
