"""The first run: a small MoE GPT that learns English, byte by byte."""
