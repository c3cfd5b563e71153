"""Weights and training state, to and from plain data and files."""
