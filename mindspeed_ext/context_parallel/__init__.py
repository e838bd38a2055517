"""Context parallelism: ring, Ulysses and hybrid attention over a sequence in zigzag shards."""
