"""Data sets. The loader and the one-hot encoders are importable from ``flux`` itself."""

from flux.data.citations import cora
from flux.data.digits import mnist, mnist_sample
from flux.data.plays import shakespeare

__all__ = ["cora", "mnist", "mnist_sample", "shakespeare"]
