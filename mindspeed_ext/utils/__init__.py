"""Small helpers that several features share."""
