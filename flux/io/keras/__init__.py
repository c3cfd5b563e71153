"""Reading the weights that Keras 3 saves. Nothing here imports Keras."""
