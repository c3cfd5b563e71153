"""Losses. Each takes ``(prediction, target)``, and most fold the examples with ``agg``."""
