"""Ranks compare their settings at start-up, before a difference can make them drift or hang."""
