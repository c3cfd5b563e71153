"""Data sets. The loader and the one-hot encoders are importable from ``flux`` itself."""

from flux.data.digits import mnist, mnist_sample

__all__ = ["mnist", "mnist_sample"]
