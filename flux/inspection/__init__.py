"""Looking at a model: its parts, their outputs, and shapes found without computing."""
