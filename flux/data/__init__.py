"""Data sets. The loader and the one-hot encoders are importable from ``flux`` itself."""

import typing as _typing

from flux.system.imports import imports_in as _imports_in

__all__ = ["cora", "image_folder", "mnist", "mnist_sample", "shakespeare"]

if _typing.TYPE_CHECKING:
    from flux.data.datasets.cora import cora
    from flux.data.datasets.mnist import mnist, mnist_sample
    from flux.data.datasets.shakespeare import shakespeare
    from flux.data.image_folders import image_folder
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'flux.data' has no attribute {name!r}")
        return _imports_in(__name__)[name]()

    def __dir__() -> list[str]:
        return __all__
