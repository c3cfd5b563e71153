"""Loops whose body is recorded once: ``scan``, its primitive, and that primitive's rules."""
