"""Version 1 of the checkpoint format: when it is enough, and how to read flux 0.1's files."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flux.data.columns import columns_of
from flux.io.arrays import NUMBERS
from flux.io.keys import Key, Place, dotted, holds_array, places
from flux.io.matching import Loading, Stored
from flux.layers.convolutional import ConvTranspose
from flux.optim.chains import MixedPrecision
from flux.optim.pipeline import has_master
from flux.optim.rules import Rule
from flux.optim.states import OptimiserState, window_sizes
from flux.system.notices import notify
from flux.tree.buffer import Buffer
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Tree, is_array
from flux.tree.parameters import Parameters
from flux.tree.streams import stream_of
from flux.tree.walking import walk


def lowest_version(model: Tree, opt: OptimiserState | None) -> int:
    """Return 1 if flux 0.1 would read all of this checkpoint and mean the same by it, or else 2."""
    needs_2 = _unknown_to_version_1(model) or _padded_anew(model) or columns_of(model)
    return 2 if needs_2 or (opt is not None and not _fits_version_1(model, opt)) else 1


def expect_version_1(loading: Loading, model: Tree, is_ours: bool = True) -> None:
    """Prepare for a file that flux 0.1 may have written."""
    loading.unstored = _unknown_to_version_1(model)
    for path in _padded_anew(model) if is_ours else ():
        notify(
            f"since {loading.source} was saved, padding='same' in {path} has come to pad as "
            "Keras does. CHANGELOG.md gives the padding that it was trained with."
        )


def _unknown_to_version_1(model: Tree) -> set[str]:
    """Its files, safetensors too, held only the numbers and generators in the model's own tree."""
    known = set()
    for path, leaf, _ in walk(model):
        leaf = leaf.value if isinstance(leaf, Buffer) else leaf
        if (is_array(leaf) and leaf.dtype.kind in NUMBERS) or isinstance(leaf, np.random.Generator):
            known.add(path)
    return {path for _, path, leaf in places(model) if holds_array(leaf) or stream_of(leaf)} - known


def _fits_version_1(model: Tree, opt: OptimiserState) -> bool:
    """It resumed only in a loader that draws no noise, and kept no arrays for callbacks."""
    progress = opt.progress
    done, total = progress.place or (0, 0)
    rules = (opt.rules[r] for r in opt.rule_of)
    return not (
        opt.windows
        or any(map(_has_implicit_master, rules, Parameters(model).arrays))
        or progress.noise
        or progress.kept
        or progress.tallies
        or any(len(sums) > 2 for sums in (progress.sums or {}).values())
        or (done and total and (done < total or progress.sums))
        or any(
            counts.get("weights") or counts.get("stops") for counts in progress.patience.values()
        )
    )


def _has_implicit_master(rule: Rule, x: Array) -> bool:
    return has_master(rule, x) and not isinstance(rule, MixedPrecision)


def _padded_anew(model: Tree) -> list[str]:
    return [
        path for path, x, _ in walk(model) if isinstance(x, Layer) and _pads_same_with_a_stride(x)
    ]


def _pads_same_with_a_stride(layer: Layer) -> bool:
    settings = vars(layer)
    stride = settings.get("stride") or settings.get("window", 1)
    is_same = isinstance(settings.get("padding"), str) and settings["padding"] == "same"
    return is_same and np.max(stride) > 1 and not isinstance(layer, ConvTranspose)


def state_from_version_1(
    settings: dict[str, Any], stored: Mapping[Key, Stored], rules: list[tuple[Place, Rule]]
) -> dict[Key, Stored]:
    """Add what format 1 lacks to ``settings``, and return the entries as format 2 has them.

    It had no windows, as ``AccumGrad`` went by the count, and a master copy only on request.
    """
    entries, settings["windows"] = dict(stored), {}
    for home, rule in rules:
        prefix = "optimiser", "state", *home.key
        if (*prefix, "count") not in stored:
            continue
        count = int(stored[*prefix, "count"].read())
        for size in window_sizes(rule):
            count, batches = divmod(count, size)
            window = count + 1, batches, float(batches), 0
            settings["windows"].setdefault(dotted(home.key), []).append(window)
        if _has_implicit_master(rule, home.content):
            slots = {
                int(k[-1]): e for k, e in stored.items() if k[:-1] == prefix and k[-1].isdigit()
            }
            entries |= {(*prefix, str(i + 1)): entry for i, entry in slots.items()}
            entries[*prefix, "0"] = Stored.of(np.zeros(home.content.shape, np.float32))
    return entries
