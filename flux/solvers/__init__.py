"""Solvers that gradients pass through."""
