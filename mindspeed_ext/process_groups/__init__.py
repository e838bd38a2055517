"""Which rank belongs to which group. Only the subpackages, which compute, import torch."""
