"""Expert groups in a rank order of their own. `process_groups.layout` gives their ranks."""
