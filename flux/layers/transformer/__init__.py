"""Attention, and the other parts of a transformer."""
