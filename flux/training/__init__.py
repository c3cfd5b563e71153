"""Training: one step, the loop around it with its callbacks, prediction and ``minimize``."""
