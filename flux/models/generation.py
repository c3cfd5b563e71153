"""``generate``: continuing prompts, one token at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from flux.compiler.codegen.source import round_up
from flux.core.randomness import generator
from flux.devices.placement import delivered
from flux.errors import NonFiniteError, ShapeError
from flux.functional.arguments import is_count, is_whole, number, read
from flux.habits import knows_habits
from flux.models.common import checked_mask
from flux.models.decoding import Decoder
from flux.models.language import LanguageModel
from flux.tree.layer import Wrapped
from flux.tree.leaves import Array, is_array

_MOST_RESERVED = 512
"""New tokens that a cache has room for at first. A generous limit then costs no memory."""


@knows_habits
def generate(
    model: Any,
    tokens: Any,
    max_new_tokens: int,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Iterable[int] | None = None,
    *,
    mask: Any = None,
    stream: bool = False,
    rng: Any = None,
    compile: bool = True,
) -> Any:
    """Return a list of the new tokens of a prompt, or such a list for each prompt of a batch.

    Prompts may differ in length. If they are padded, ``mask`` marks their real tokens. With
    ``temperature=0`` each token is the likeliest. Otherwise it is drawn from the ``top_k``
    likeliest, and of those from the fewest that hold ``top_p`` of the probability. A token in
    ``stop`` is its prompt's last.

    With ``stream=True`` the result is an iterator that yields each token as it is found: for a
    batch, a list of them, with ``None`` for a prompt that has stopped. ``rng``, a seed or a NumPy
    generator, gives the call draws of its own; without it, ``flux.seed`` decides.
    """
    model = _checked_model(model)
    is_batch, prompts = _as_prompts(tokens, mask)
    if not is_count(max_new_tokens):
        raise ValueError(f"generate needs a count for max_new_tokens but got {max_new_tokens!r}.")
    if (longest := max(map(len, prompts))) + max_new_tokens > model.context:
        raise ShapeError(
            f"This {type(model).__name__} has a context of {model.context} tokens, which a prompt "
            f"of {longest} and max_new_tokens={max_new_tokens} would pass. Shorten the prompt, or "
            "ask for fewer."
        )
    choose, stops = _chooser(temperature, top_k, top_p, rng), _as_stops(stop)
    steps = _steps(model, prompts, max_new_tokens, choose, stops, compile)
    if stream:
        return steps if is_batch else (token for (token,) in steps)
    found = list(steps)
    texts = [[step[i] for step in found if step[i] is not None] for i in range(len(prompts))]
    return texts if is_batch else texts[0]


def _steps(
    model: LanguageModel,
    prompts: list[Array],
    count: int,
    choose: Callable[[Array], Array],
    stops: list[int],
    compile: bool,
) -> Iterator[list[int | None]]:
    longest = max(map(len, prompts))
    gaps = np.array([longest - len(prompt) for prompt in prompts])
    tokens = np.stack([np.pad(prompt, (longest - len(prompt), 0)) for prompt in prompts])
    # Rounded, so that the next call is likely to have this one's plans.
    capacity = round_up(longest + min(count, _MOST_RESERVED), _MOST_RESERVED // 2)
    decoder = Decoder(model, gaps if gaps.any() else None, capacity, compile)
    has_stopped = np.zeros(len(prompts), bool)
    for _ in range(count):
        chosen = choose(_checked_logits(delivered(decoder.after(tokens), "cpu")))
        yield [None if done else int(t) for t, done in zip(chosen, has_stopped, strict=True)]
        has_stopped |= np.isin(chosen, stops)
        if has_stopped.all():
            return
        tokens = chosen[:, None]


def _checked_logits(logits: Array) -> Array:
    logits = np.asarray(logits, np.float64 if logits.dtype == np.float64 else np.float32)
    if not np.isfinite(logits.max(axis=-1)).all():  # minus infinity may rule a token out
        raise NonFiniteError(
            "The model's logits are not finite, so generate cannot choose a token. Check its "
            "weights, and if they are float16, use bfloat16 or float32, which do not overflow."
        )
    return logits


def _chooser(
    temperature: float, top_k: int | None, top_p: float | None, rng: Any
) -> Callable[[Array], Array]:
    temperature = number("generate", "temperature", temperature, 0, 1e30)
    if top_k is not None and not (is_count(top_k) and top_k > 0):
        raise ValueError(f"generate needs a positive integer or None for top_k but got {top_k!r}.")
    top_p = 1 if top_p is None else number("generate", "top_p", top_p, 0, 1)
    if temperature == 0:
        return partial(np.argmax, axis=-1)
    own = None if rng is None else generator(rng)

    def drawn(logits: Array) -> int:
        candidates = np.arange(len(logits))
        if top_k is not None and top_k < len(logits):
            candidates = np.argpartition(-logits, top_k - 1)[:top_k]
        if top_p < 1:
            candidates = candidates[np.argsort(-logits[candidates])]
        totals = np.cumsum(np.exp((logits[candidates] - np.float64(logits.max())) / temperature))
        kept = totals[np.searchsorted(totals, top_p * totals[-1])]
        return int(candidates[np.searchsorted(totals, kept * generator(own).random(), "right")])

    return lambda logits: np.array([drawn(row) for row in logits])


def _checked_model(model: Any) -> LanguageModel:
    while isinstance(model, Wrapped):
        model = model.layer
    if not isinstance(model, LanguageModel):
        raise TypeError(
            "generate needs a flux.models.LanguageModel, such as a Llama or a GPT2, but got a "
            f"{type(model).__name__}."
        )
    if model.classes is not None:
        raise TypeError("generate needs a model that predicts tokens, but this one has classes.")
    return model


def _as_prompts(tokens: Any, mask: Any) -> tuple[bool, list[Array]]:
    """Tell whether ``tokens`` is a batch, and return its prompts without their padding."""
    rows = read(tokens) if is_array(tokens) else tokens
    is_sequence = isinstance(rows, list | tuple) or np.ndim(rows) > 0
    is_batch = is_sequence and any(np.ndim(row) for row in rows[:1])
    prompts = [
        read(row) if is_array(row) else np.asarray(row) for row in (rows if is_batch else [rows])
    ]
    if any(prompt.ndim != 1 or not is_whole(prompt) for prompt in prompts):
        raise TypeError(
            "generate needs a list of integer tokens, such as tokenizer.encode(text).ids, or a "
            "list of such prompts."
        )
    if mask is not None:
        if len(set(map(len, prompts))) > 1:
            raise ShapeError("generate's mask is for padded prompts, but these differ in length.")
        real = read(checked_mask("generate", mask, read(rows).shape)).reshape(len(prompts), -1)
        prompts = [prompt[kept] for prompt, kept in zip(prompts, real, strict=True)]
    if not all(map(len, prompts)):
        raise ValueError(
            "generate needs at least one token in each prompt. To write from nothing, pass the "
            "token that begins a text."
        )
    return is_batch, [prompt.astype(np.int64) for prompt in prompts]


def _as_stops(stop: Any) -> list[int]:
    stops = [] if stop is None else list(stop) if np.iterable(stop) else [stop]
    if not all(map(is_count, stops)):
        raise TypeError(
            "generate needs a token or several for stop, such as tokenizer.token_to_id(text), but "
            f"got {stop!r}."
        )
    return stops
