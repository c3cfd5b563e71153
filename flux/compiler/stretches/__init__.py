"""Cutting a recording where Python reads a value, into stretches that repeat from lap to lap."""
