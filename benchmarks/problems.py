"""The research suite's problems without a framework: their sizes, weights, data and shared code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from models import LSTM, Attention, Dense, Embedding, LayerNorm, Model, chain
from networks import CLASSES, feed_forward, transformer_block, vector_field

Batch = tuple[np.ndarray, ...]

SOLVER_TOLERANCE = 1e-5  # the solver takes 5 laps at first, and about 30 once the field is learnt


class Problem(Protocol):
    task: ClassVar[str]  # the function of each contender that takes it on
    steps: int  # in a run, or in an epoch

    def batch(self, rng: np.random.Generator) -> Batch: ...


@dataclass(frozen=True)
class Sentences:
    """Classifying batches of sentences, whose length is drawn anew at each step."""

    steps: int = 500
    sentences: int = 16
    shortest: int = 8
    longest: int = 128
    words: int = 1000
    width: int = 128

    @property
    def embedding(self) -> Embedding:
        return Embedding(self.words, self.width)

    def batch(self, rng: np.random.Generator) -> Batch:
        length = rng.integers(self.shortest, self.longest, endpoint=True)
        tokens = rng.integers(self.words, size=(self.sentences, length))
        return tokens, rng.integers(CLASSES, size=self.sentences)


class Ragged(Sentences):
    """``head(blocks(embedding(tokens) + positions[:length]).mean(1))``."""

    task = "ragged"

    def parts(self) -> tuple[Model, Model, Model, Model]:
        """The embedding, the positions, the blocks and the head."""
        blocks = chain(*[transformer_block(self.width, causal=False)] * 2, LayerNorm(self.width))
        positions = Embedding(self.longest, self.width)
        return self.embedding, positions, blocks, Dense(self.width, CLASSES)


class RaggedLSTM(Sentences):
    """Each sentence has its own length, and is classified by the state after its last word."""

    task = "ragged_lstm"

    def parts(self) -> tuple[Model, LSTM, Model]:
        return self.embedding, LSTM(self.width, depth=2), Dense(self.width, CLASSES)

    def batch(self, rng: np.random.Generator) -> Batch:
        tokens, labels = super().batch(rng)
        longest = tokens.shape[1]
        lengths = rng.integers(self.shortest, longest, self.sentences, endpoint=True)
        lengths[rng.integers(self.sentences)] = longest
        return tokens, lengths, labels


@dataclass(frozen=True)
class Graphs:
    """Classifying nodes. In each round a node adds the mean of the messages that reach it."""

    task = "graphs"
    steps: int = 600
    nodes: tuple[int, int] = (100, 1000)
    edges: tuple[int, int] = (500, 5000)
    width: int = 64

    def parts(self) -> list[Model]:
        """The layer that makes each round's messages, and then the head."""
        return [*[Dense(self.width, self.width, "relu")] * 3, Dense(self.width, CLASSES)]

    def batch(self, rng: np.random.Generator) -> Batch:
        nodes, edges = (rng.integers(*span, endpoint=True) for span in (self.nodes, self.edges))
        senders, receivers = rng.integers(nodes, size=edges), rng.integers(nodes, size=edges)
        return normal(rng, nodes, self.width), senders, receivers, rng.integers(CLASSES, size=nodes)


@dataclass(frozen=True)
class Trees:
    """Classifying a sentence by a recursive network over its parse tree, which never repeats."""

    task = "trees"
    steps: int = 2000
    lengths: tuple[int, int] = (8, 40)
    words: int = 1000
    width: int = 64

    def parts(self) -> list[Model]:
        """The embedding, the layer that joins two branches, and the head."""
        join = Dense(2 * self.width, self.width, "tanh")
        return [Embedding(self.words, self.width), join, Dense(self.width, CLASSES)]

    def batch(self, rng: np.random.Generator) -> Batch:
        """The words, a rank for each gap between two, and the label."""
        length = rng.integers(*self.lengths, endpoint=True)
        tokens = rng.integers(self.words, size=length)
        return tokens, rng.permutation(length - 1), rng.integers(CLASSES, size=1)


def parsed(ranks: list[int], start: int = 0) -> Any:
    """Nested pairs of the words' positions. Each phrase parts at its gap of the highest rank."""
    if not ranks:
        return start
    gap = ranks.index(max(ranks))
    return parsed(ranks[:gap], start), parsed(ranks[gap + 1 :], start + gap + 1)


@dataclass(frozen=True)
class Adaptive:
    """Learning a field that turns points about the origin, through an adaptive solver."""

    task = "adaptive"
    steps: int = 400
    points: int = 16
    width: int = 50

    @property
    def field(self) -> Model:
        return vector_field(self.width)

    def batch(self, rng: np.random.Generator) -> Batch:
        x = normal(rng, self.points, 2)
        return x, x @ np.float32([[0, 1], [-1, 0]])


def bogacki_shampine(field: Callable[[Any], Any], x: Any, dt: float) -> tuple[Any, Any]:
    """A third-order Runge-Kutta step, and how far it is from the embedded second-order one."""
    k1 = field(x)
    k2 = field(x + dt / 2 * k1)
    k3 = field(x + 3 * dt / 4 * k2)
    new = x + dt / 9 * (2 * k1 + 3 * k2 + 4 * k3)
    error = dt / 72 * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * field(new))
    return new, abs(error).max()


def integrate(attempt: Callable[[Any, float], tuple[Any, Any]], x: Any) -> Any:
    """Over one unit of time, in steps as long as their error allows."""
    left, dt = 1.0, 0.1
    while left > 0:
        dt = min(dt, left)
        new, error = attempt(x, dt)
        excess = error.item() / SOLVER_TOLERANCE
        if excess <= 1:
            x, left = new, left - dt
        dt *= min(0.9 / max(excess, 1e-6) ** (1 / 3), 5.0)
    return x


@dataclass(frozen=True)
class Decode:
    """A step writes all the tokens, after a prompt of some length that is already in the cache.

    The blocks are pre-norm, positions are learnt, and the embedding also makes the logits.
    """

    task = "decode"
    in_place: bool
    steps: int = 1
    tokens: int = 128
    prompt: tuple[int, int] = (8, 64)
    words: int = 4096
    width: int = 384
    heads: int = 6
    depth: int = 6

    @property
    def context(self) -> int:
        return self.prompt[1] + self.tokens

    def tables(self, rng: np.random.Generator) -> list[np.ndarray]:
        """The embedding and the positions, which are too small to choose the next token alone."""
        return [0.02 * normal(rng, rows, self.width) for rows in (self.words, self.context)]

    def block(self) -> tuple[Attention, Model]:
        return Attention(self.width, self.heads), feed_forward(self.width)

    def batch(self, rng: np.random.Generator) -> Batch:
        """The prompt's last token, and each block's keys and values for those before it."""
        length = rng.integers(*self.prompt, endpoint=True)
        return rng.integers(self.words, size=1), normal(rng, self.depth, 2, length, self.width)


@dataclass(frozen=True)
class Table:
    """Moving some rows of a large table towards their targets, by the sum of squared errors."""

    task = "table"
    rule: Literal["descent", "adam"]
    steps: int = 256
    rows: int = 1_000_000
    width: int = 64
    lookups: int = 1024
    rate: float = 0.01

    @property
    def embedding(self) -> Embedding:
        return Embedding(self.rows, self.width)

    def batch(self, rng: np.random.Generator) -> Batch:
        return rng.integers(self.rows, size=self.lookups), normal(rng, self.lookups, self.width)


@dataclass(frozen=True)
class Wave:
    """A membrane with fixed edges is let go. How does its last shape depend on its speeds?"""

    task = "wave"
    scan: bool
    steps: int = 8
    side: int = 64
    laps: int = 1000

    def batch(self, rng: np.random.Generator) -> Batch:
        """The speed at each point, in cells a lap, and the first shape."""
        modes = np.sin(np.outer(np.linspace(0, np.pi, self.side), range(1, 5)))
        speed = rng.uniform(0.3, 0.5, (self.side, self.side))
        return np.float32(speed), np.float32(modes @ rng.standard_normal((4, 4)) @ modes.T)


def leapfrog(old: Any, u: Any, squares: Any) -> Any:
    """The inner points of the wave's next shape, given the squares of their speeds."""
    inner = u[1:-1, 1:-1]
    curvature = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner
    return 2 * inner - old[1:-1, 1:-1] + squares * curvature


@dataclass(frozen=True)
class Laplacian:
    """Fitting a network's Laplacian to a source, as in Poisson's equation."""

    task = "laplacian"
    steps: int = 64
    points: int = 1024
    width: int = 64

    @property
    def network(self) -> Model:
        hidden = Dense(self.width, self.width, "tanh")
        return chain(Dense(3, self.width, "tanh"), hidden, hidden, Dense(self.width, 1))

    def batch(self, rng: np.random.Generator) -> Batch:
        x = normal(rng, self.points, 3)
        return x, np.sin(x).prod(1)


@dataclass(frozen=True)
class ScalarLoops:
    """The value and the gradient of a program that reads and writes one float64 at a time."""

    task = "scalar_loops"
    program: Callable[[Any], Any]
    steps: int = 64
    side: int = 12

    def batch(self, rng: np.random.Generator) -> Batch:
        return (rng.standard_normal((self.side, self.side)) + self.side * np.eye(self.side),)


def lu(a: Any) -> Any:
    """Doolittle's factorisation, without pivoting."""
    a, n = a.copy(), len(a)
    for k in range(n):
        for i in range(k + 1, n):
            a[i, k] = a[i, k] / a[k, k]
            for j in range(k + 1, n):
                a[i, j] = a[i, j] - a[i, k] * a[k, j]
    return np.sum(a**2)


def gauss_seidel(u: Any) -> Any:
    """One sweep for Laplace's equation on a grid."""
    u, n = u.copy(), len(u)
    for i in range(1, n - 1):
        for j in range(1, n - 1):
            u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return np.sum(u**2)


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)
