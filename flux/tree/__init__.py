"""Models as trees: layers, buffers, and one walk over any nesting of them."""
