"""Sorts, scans and small factorisations, as C that takes the place of a call of NumPy."""
