"""The primitives, and NumPy's operators and functions written in them."""
