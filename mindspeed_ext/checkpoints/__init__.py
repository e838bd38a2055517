"""Checkpoint folders on disk: their trackers, safe replacement, and checks for damage."""
