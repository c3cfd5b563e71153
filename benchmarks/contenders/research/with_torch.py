"""Research code in PyTorch, eagerly or under ``torch.compile(dynamic=True)``."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import models
import numpy as np
import problems
import torch
from problems import Batch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, scaled_dot_product_attention
from workloads import LEARNING_RATE, WEIGHT_SEED

from contenders import Entry, Job
from contenders.with_torch import ACTIVATIONS, build, built, on_host

Cache = list[tuple[Tensor, Tensor]]  # each block's keys and values: (1, heads, time, features)

torch.set_flush_denormal(True)  # as XLA does by default


def compiled(f: Callable[..., Any], entry: Entry, *, whole: bool = True) -> Callable[..., Any]:
    return torch.compile(f, fullgraph=whole, dynamic=True) if entry.compiled else f


def tensors(batches: list[Batch]) -> list[tuple[Tensor, ...]]:
    return [tuple(map(torch.tensor, batch)) for batch in batches]


def layers(parts: Iterable[models.Model]) -> nn.ModuleList:
    rng = np.random.default_rng(WEIGHT_SEED)
    return nn.ModuleList(build(part, rng) for part in parts)


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)


def training(loss: Callable[..., Tensor], opt: torch.optim.Optimizer, batches: list[Batch]) -> Job:
    def step(*batch: Tensor) -> float:
        opt.zero_grad()
        value = loss(*batch)
        value.backward()
        opt.step()
        return value.item()

    return Job(step, tensors(batches))


def ragged(problem: problems.Ragged, batches: list[Batch], entry: Entry) -> Job:
    embedding, positions, blocks, head = model = layers(problem.parts())

    def loss(tokens: Tensor, labels: Tensor) -> Tensor:
        x = embedding(tokens) + positions.weight[: tokens.shape[1]]
        return cross_entropy(head(blocks(x).mean(1)), labels)

    return training(compiled(loss, entry), adam(model), batches)


def ragged_lstm(problem: problems.RaggedLSTM, batches: list[Batch], entry: Entry) -> Job:
    """Runs on past each sentence's end, since a packed sequence would forgo the fused kernel."""
    embedding, stack, head = model = layers(problem.parts())
    sentences = torch.arange(problem.sentences)

    def loss(tokens: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(head(stack(embedding(tokens))[lengths - 1, sentences]), labels)

    batches = [(tokens.T.copy(), *rest) for tokens, *rest in batches]
    return training(compiled(loss, entry, whole=False), adam(model), batches)


def graphs(problem: problems.Graphs, batches: list[Batch], entry: Entry) -> Job:
    *rounds, head = model = layers(problem.parts())

    def loss(x: Tensor, senders: Tensor, receivers: Tensor, labels: Tensor) -> Tensor:
        degrees = torch.zeros(x.shape[0]).index_add_(0, receivers, torch.ones(receivers.shape))
        shares = 1 / degrees.clamp(min=1)[:, None]
        for dense in rounds:
            messages = dense(x.index_select(0, senders))
            x = x.addcmul(torch.zeros_like(x).index_add_(0, receivers, messages), shares)
        return cross_entropy(head(x), labels)

    return training(compiled(loss, entry), adam(model), batches)


def trees(problem: problems.Trees, batches: list[Batch], entry: Entry) -> Job:
    embedding, join, head = model = layers(problem.parts())

    def loss(tokens: Tensor, ranks: Tensor, label: Tensor) -> Tensor:
        words = embedding(tokens).split(1)

        def encoded(tree: Any) -> Tensor:
            if isinstance(tree, int):
                return words[tree]
            return join(torch.cat([encoded(branch) for branch in tree], 1))

        return cross_entropy(head(encoded(problems.parsed(ranks.tolist()))), label)

    return training(loss, adam(model), batches)


def adaptive(problem: problems.Adaptive, batches: list[Batch], entry: Entry) -> Job:
    field = built(problem.field, entry)
    lap = compiled(partial(problems.bogacki_shampine, field), entry)

    def attempt(x: Tensor, dt: float) -> tuple[Tensor, Tensor]:
        return lap(x, torch.tensor(dt) if entry.compiled else dt)  # or each dt could be compiled

    return training(lambda x, y: mse_loss(problems.integrate(attempt, x), y), adam(field), batches)


def weights(*arrays: np.ndarray) -> list[nn.Parameter]:
    """As parameters, whose sizes torch.compile takes to be fixed."""
    return [nn.Parameter(torch.tensor(array)) for array in arrays]


class Block(nn.Module):
    """Its weights are (in, out), which was measured to be faster for one row."""

    def __init__(self, problem: problems.Decode, rng: np.random.Generator) -> None:
        super().__init__()
        attention, feed_forward = problem.block()
        *inward, outward = attention.draw(rng)
        _, up, down = feed_forward.layers
        self.weights = weights(np.hstack(inward), outward, *up.draw(rng), *down.draw(rng))
        self.norms = nn.LayerNorm(problem.width), nn.LayerNorm(problem.width)
        self.heads, self.in_place = problem.heads, problem.in_place

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, t: int) -> Any:
        inward, outward, up, up_bias, down, down_bias = self.weights
        q, k, v = (self.norms[0](x) @ inward).view(3, 1, self.heads, 1, -1)
        if self.in_place:
            keys[:, :, t : t + 1], values[:, :, t : t + 1] = k, v
            mixed = scaled_dot_product_attention(q, keys[:, :, : t + 1], values[:, :, : t + 1])
        else:
            keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
            mixed = scaled_dot_product_attention(q, keys, values)
        x = x.addmm(mixed.reshape(x.shape), outward)
        hidden = ACTIVATIONS["gelu"](up_bias.addmm(self.norms[1](x), up))
        return x + down_bias.addmm(hidden, down), (keys, values)


def decode(problem: problems.Decode, batches: list[Batch], entry: Entry) -> Job:
    rng = np.random.default_rng(WEIGHT_SEED)
    table, positions = problem.tables(rng)
    embedding, positions, head = weights(table, positions, table.T.copy())
    blocks = [Block(problem, rng) for _ in range(problem.depth)]
    norm = nn.LayerNorm(problem.width)

    @partial(compiled, entry=entry)
    def advance(token: Tensor, cache: Cache, t: int) -> tuple[Tensor, Tensor, Cache]:
        x, new_cache = embedding[token] + positions[t], []
        for block, (keys, values) in zip(blocks, cache, strict=True):
            x, kept = block(x, keys, values, t)
            new_cache.append(kept)
        logits = norm(x) @ head
        return logits.argmax(-1), logits, cache if problem.in_place else new_cache

    def cached(rows: Tensor) -> Tensor:
        room = problem.context - len(rows) if problem.in_place else 0
        rows = nn.functional.pad(rows, (0, 0, 0, room))
        return rows.view(1, len(rows), problem.heads, -1).transpose(1, 2).contiguous()

    @torch.inference_mode()
    def step(token: Tensor, prompt: Tensor) -> list[Tensor]:
        start, token, written = prompt.shape[2], token.clone(), []
        cache = [(cached(keys), cached(values)) for keys, values in prompt]
        for t in range(start, start + problem.tokens):
            token, logits, cache = advance(token, cache, t)
            written.append(token)
        return [torch.cat(written), logits]

    return Job(step, tensors(batches), on_host)


def table(problem: problems.Table, batches: list[Batch], entry: Entry) -> Job:
    embedding = built(problem.embedding, entry)
    embedding.sparse = True
    rule = torch.optim.SparseAdam if problem.rule == "adam" else torch.optim.SGD

    def loss(rows: Tensor, targets: Tensor) -> Tensor:
        return mse_loss(embedding(rows), targets, reduction="sum")

    return training(loss, rule(embedding.parameters(), problem.rate), batches)


def wave(problem: problems.Wave, batches: list[Batch], entry: Entry) -> Job:
    @partial(compiled, entry=entry)  # one lap, since torch.compile would unroll them all
    def advance(old: Tensor, u: Tensor, squares: Tensor) -> Tensor:
        return nn.functional.pad(problems.leapfrog(old, u, squares), (1, 1, 1, 1))

    def step(speed: Tensor, u: Tensor) -> list[Tensor]:
        old, squares = u, speed.requires_grad_()[1:-1, 1:-1] ** 2
        for _ in range(problem.laps):
            old, u = u, advance(old, u, squares)
        value = u.square().mean()
        return [value, *torch.autograd.grad(value, speed)]

    return Job(step, tensors(batches), on_host)


def laplacian(problem: problems.Laplacian, batches: list[Batch], entry: Entry) -> Job:
    network = built(problem.network, entry)
    # torch.func.hessian goes forward over reverse, which fails under torch.compile.
    jacobian = torch.func.jacrev if entry.compiled else torch.func.jacfwd
    hessian = jacobian(torch.func.grad(lambda x: network(x)[0]))

    def loss(points: Tensor, source: Tensor) -> Tensor:
        return mse_loss(torch.vmap(hessian)(points).diagonal(0, 1, 2).sum(1), source)

    # No size changes here.
    forward = torch.compile(loss, dynamic=False) if entry.compiled else loss
    return training(forward, adam(network), batches)
