"""Functions that layers are made of, written in plain NumPy calls."""
