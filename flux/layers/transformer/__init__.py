"""The parts of a transformer, around ``MultiHeadAttention``."""
