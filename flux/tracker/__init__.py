"""Reverse-mode differentiation: tracked arrays, the backward pass and its entry points."""
