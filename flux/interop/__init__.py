"""Other libraries on our arrays, through their hooks. Each file is loaded with its library."""
