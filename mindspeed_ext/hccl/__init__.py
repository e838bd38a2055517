"""Each group's HCCL options, from files, flags and the model. Nothing here imports torch."""
