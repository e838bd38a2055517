"""Computation on tensors that are cut both ways. Nothing here imports Megatron.

Activations are [tokens, batch, features]; "rows" are tokens and "columns" features.
"""
