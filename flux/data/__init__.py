"""Data sets. The loader and the one-hot encoders are importable from ``flux`` itself."""

from flux.data.datasets.cora import cora
from flux.data.datasets.mnist import mnist, mnist_sample
from flux.data.datasets.shakespeare import shakespeare
from flux.data.image_folders import image_folder

__all__ = ["cora", "image_folder", "mnist", "mnist_sample", "shakespeare"]
