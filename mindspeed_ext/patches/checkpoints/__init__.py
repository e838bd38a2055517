"""Saving and loading: exactly, under any layout, and without silent fall-backs."""
