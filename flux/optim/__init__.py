"""Optimisers: rules, the state that they keep for a model, and the update itself."""
