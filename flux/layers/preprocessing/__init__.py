"""Layers that prepare inputs: random changes to images, and encodings learned from data."""
