"""The language model in ``transformers``, without the bookkeeping of its own ``generate``."""

from collections.abc import Iterator
from typing import Any

import published
import torch
from problems import Batch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from workloads import LEARNING_RATE

from contenders import Entry, Job


def loaded(name: str, entry: Entry) -> Any:
    torch.set_flush_denormal(True)
    dtype = torch.bfloat16 if entry.bfloat16 else torch.float32
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)


def tensors(batches: list[Batch]) -> list[tuple[Tensor, ...]]:
    return [tuple(map(torch.from_numpy, batch)) for batch in batches]


@torch.inference_mode()
def greedy(model: Any, tokens: Tensor, count: int) -> Iterator[int]:
    tokens, cache = tokens[None], None
    for _ in range(count):
        output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.cache
        yield tokens.item()


def prompt(problem: published.Prompt, batches: list[Batch], entry: Entry) -> Job:
    model = loaded(problem.name, entry)
    return Job(lambda tokens: list(greedy(model, tokens, 1)), tensors(batches))


def token(problem: published.Token, batches: list[Batch], entry: Entry) -> Job:
    model = loaded(problem.name, entry)

    def endless(tokens: Tensor) -> Iterator[int]:
        while True:
            yield from greedy(model, tokens, problem.tokens)

    stream = endless(*tensors(batches)[0])
    return Job(lambda _: next(stream), batches)


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, problem: published.Tuning) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.from_numpy(problem.first_factor(base.in_features)))
        self.b = nn.Parameter(torch.zeros(problem.rank, base.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.a @ self.b


def tuning(problem: published.Tuning, batches: list[Batch], entry: Entry) -> Job:
    model = loaded(problem.name, entry)
    for parent in list(model.model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child, problem))
    trained = [each for each in model.parameters() if each.requires_grad]
    opt = torch.optim.Adam(trained, LEARNING_RATE, fused=True)

    def step(tokens: Tensor, labels: Tensor) -> float:
        opt.zero_grad()
        logits = model(tokens, use_cache=False).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        opt.step()
        return loss.item()

    return Job(step, tensors(batches))
