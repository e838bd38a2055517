"""Expert groups in a rank order of their own."""
