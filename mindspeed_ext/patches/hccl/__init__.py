"""Each group's HCCL options."""
