"""Where documents end, from the batch to every attention layer."""
