"""A published model's ``config.json``, and the refusal of what flux does not compute."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from flux.functional.activations.common import Activation, relu
from flux.functional.activations.smooth import gelu, gelu_erf, swish

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(["gelu", "gelu_python"], gelu_erf),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], gelu),
    **dict.fromkeys(["silu", "swish"], swish),
    "relu": relu,
    "tanh": np.tanh,
}


class Config(dict[str, Any]):
    """The settings of the model called ``source``. Its errors name both."""

    def __init__(self, source: str, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.source = source

    @staticmethod
    def read(source: str, path: Path) -> "Config":
        try:
            return Config(source, dict(json.loads(path.read_bytes())))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a JSON object of settings. ({error})") from None

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"The config.json of {self.source} lacks {name}.")

    def with_defaults(self, **defaults: Any) -> "Config":
        """A file may leave out any setting that has its library's default."""
        return Config(self.source, defaults | self)

    def choice(self, name: str, supported: Collection[Any]) -> Any:
        if self[name] not in list(supported):
            raise self.refusal(name, f"It supports {', '.join(map(repr, supported))}.")
        return self[name]

    def require(self, **only: Any) -> None:
        """Refuse each of these settings if it is there with another value."""
        for name, value in only.items():
            if self.get(name) not in (None, value) and (self[name] or value):
                raise self.refusal(name, "" if value is None else f"It supports {value!r}.")

    def refusal(self, name: str, advice: str) -> ValueError:
        return ValueError(
            f"{self.source} has {name}={self[name]!r}, which flux does not support, so nothing was "
            f"loaded. {advice}".rstrip()
        )

    def activation(self, name: str) -> Activation:
        return _ACTIVATIONS[self.choice(name, _ACTIVATIONS)]

    def task(self, stem: str, supported: Collection[str]) -> str:
        """Return how the name of the model's class ends, such as "ForCausalLM"."""
        names = self.get("architectures") or [stem + next(iter(supported))]
        known = [stem + task for task in supported]
        if names[0] not in known:
            raise self.refusal("architectures", f"It supports {', '.join(known)}.")
        return str(names[0]).removeprefix(stem)

    @property
    def labels(self) -> int:
        """The number of outputs of the stored classifier."""
        return len(self["id2label"]) if self.get("id2label") else int(self.get("num_labels", 2))
