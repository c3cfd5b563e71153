"""Matrix products: one driver in C, and the data and generated code that it takes."""
