"""From a recorded graph to a program of kernels: simplify, fuse, lower, plan memory."""
