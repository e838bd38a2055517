"""Which rank belongs to which group. Nothing here imports torch."""
