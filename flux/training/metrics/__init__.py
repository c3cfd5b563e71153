"""Figures that are reported but not trained on. Each takes ``(prediction, target)``."""
