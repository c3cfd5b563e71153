"""Layers: a few fields and a call each."""
