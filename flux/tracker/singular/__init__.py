"""Functions that are smooth where one of their steps has no derivative."""
