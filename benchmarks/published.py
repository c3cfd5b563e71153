"""The pretrained suite's problems without a framework: the models' names, and their inputs."""

from dataclasses import dataclass

import numpy as np
from problems import Batch

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = 134_515_008
WORDS = 1000, 30_000
"""Ordinary tokens, in every model's vocabulary."""


@dataclass(frozen=True)
class Prompt:
    """Reading a prompt, up to the first new token."""

    task = "prompt"
    name = LANGUAGE_MODEL
    length: int = 256
    dtype: str = "float32"
    steps: int = 4

    @property
    def weight_bytes(self) -> int:
        return PARAMETERS * (2 if self.dtype == "bfloat16" else 4)

    def batch(self, rng: np.random.Generator) -> Batch:
        """A phrase that repeats, so that the next token is beyond doubt in any precision."""
        return (np.resize(rng.integers(*WORDS, size=12), self.length),)


@dataclass(frozen=True)
class Token(Prompt):
    """One greedy token. After ``tokens`` of them, the text starts again from its prompt."""

    task = "token"
    length: int = 64
    steps: int = 1
    tokens: int = 128


@dataclass(frozen=True)
class Tuning:
    """An Adam step of adapters on all seven linear layers of each block."""

    task = "tuning"
    name = LANGUAGE_MODEL
    texts: int = 4
    length: int = 128
    rank: int = 8
    steps: int = 4

    def batch(self, rng: np.random.Generator) -> Batch:
        tokens = rng.integers(*WORDS, size=(self.texts, self.length + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()

    def first_factor(self, inputs: int) -> np.ndarray:
        """It depends on the size alone, so that the order of the layers does not matter."""
        rng = np.random.default_rng(inputs)
        return (rng.uniform(-1, 1, (inputs, self.rank)) / np.sqrt(inputs)).astype(np.float32)


@dataclass(frozen=True)
class Encoding:
    """The hidden states of eight batches of sentences, each padded to its longest."""

    task = "encoding"
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences: int
    lengths: tuple[int, int] = (8, 64)
    calls: int = 8
    steps: int = 1

    def batch(self, rng: np.random.Generator) -> Batch:
        """The tokens and the mask of each call, in turn."""
        arrays = []
        for lengths in rng.integers(*self.lengths, size=(self.calls, self.sentences, 1)):
            mask = np.arange(lengths.max()) < lengths
            arrays += rng.integers(*WORDS, size=mask.shape) * mask, mask.astype(np.int64)
        return tuple(arrays)


@dataclass(frozen=True)
class Classifying:
    """The logits of one image, whose channels are last."""

    task = "classifying"
    name = "microsoft/resnet-50"
    steps: int = 4

    def batch(self, rng: np.random.Generator) -> Batch:
        return (rng.standard_normal((1, 224, 224, 3), np.float32),)


def calls_in(batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(zip(batch[::2], batch[1::2], strict=True))
