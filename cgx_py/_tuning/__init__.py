"""Measures errors and times in the DDP hook, and chooses bits by them."""
