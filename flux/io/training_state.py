"""What training needs, beside the weights, to go on exactly where it stopped."""

import copy
import functools
from collections.abc import Container, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from flux.core.budget import PlanBudget
from flux.core.foreign import is_scipy_sparse
from flux.core.randomness import set_stream_state, stream_state
from flux.data.loader import Cursor
from flux.io.hdf5 import as_json, from_json
from flux.io.keys import Key, Place, dotted, places
from flux.io.matching import Damaged, Loading, Stored
from flux.io.migrations import state_from_version_1
from flux.optim.progress import Progress
from flux.optim.rules import Rule
from flux.optim.states import OptimiserState, Window
from flux.system.notices import notify
from flux.tree.leaves import Array, OnDevice, Tree
from flux.tree.parameters import Parameters
from flux.tree.streams import stream_of

_SETTINGS, _NOTES, _RANDOM = ("optimiser", "settings"), ("optimiser", "notes"), ("random",)
_LINK = "$array"


def entries(model: Tree, opt: OptimiserState | None) -> dict[Key, Array]:
    """Return the random state, and that of ``opt``, as arrays by their keys."""
    layers = {dotted(place.key): stream.state for place, stream in _streams(model)}
    found: dict[Key, Array] = {_RANDOM: as_json({"flux": stream_state(), "layers": layers})}
    if opt is None:
        return found

    def linked(note: Any) -> Any:
        """Store each array apart, with a link in its place."""
        note = note.fetched() if isinstance(note, OnDevice) else note
        if isinstance(note, np.ndarray) or is_scipy_sparse(note):
            name = str(len(found) - 1)
            found[*_NOTES, name] = note.astype(str) if note.dtype == object else note
            return {_LINK: name}
        if isinstance(note, dict):
            return {name: linked(entry) for name, entry in note.items()}
        return list(map(linked, note)) if isinstance(note, list | tuple) else note

    homes = _homes(model, opt)
    notes = {name: note for name, note in vars(opt.progress).items() if note is not None}
    cursor, _ = notes.pop("cursor", None), notes.pop("is_loaded")
    budgets = {name: vars(budget) for name, budget in sorted(notes.pop("budgets").items())}
    if not notes.get("tallies"):
        notes.pop("tallies", None)  # so that a release without them opens the file
    loader = cursor and cursor._asdict()
    if loader and loader["noise"] is None:
        del loader["noise"]  # which version 1 lacks
    settings = {
        "step": opt.step,
        "rules": _described(opt.rules),
        "loader": loader,
        "notes": linked(notes),
        "parts": {dotted(home.key): r for home, r in zip(homes, opt.rule_of, strict=True) if r},
        "windows": {dotted(homes[i].key): windows for i, windows in opt.windows.items()},
        "budgets": budgets,  # beside the notes, where a reader that does not know it looks past it
    }
    slots = {key: place.content for key, place in _state_places(homes, opt).items()}
    return {_SETTINGS: as_json(settings), **slots, **found}


def stage(
    loading: Loading,
    model: Tree,
    opt: OptimiserState,
    stored: Mapping[Key, Stored],
    loaded: Container[Key],
    version: int,
) -> None:
    """Add the random state to ``loading``, and the optimiser's for the ``loaded`` parameters."""
    if _SETTINGS not in stored:
        raise ValueError(
            f"{loading.source} holds no optimiser state, so nothing was loaded. Load it without "
            "opt, or save with flux.save(path, model, opt)."
        )

    def resolved(note: dict[str, Any]) -> Any:
        return stored[*_NOTES, note[_LINK]].read() if _LINK in note else note

    homes = _homes(model, opt)
    try:
        settings = from_json(stored[_SETTINGS], object_hook=resolved)
        _stage_random(loading, model, from_json(stored[_RANDOM]))
        step, cursor = int(settings["step"]), settings["loader"] and Cursor(**settings["loader"])
        budgets = {name: _budget(**own) for name, own in dict(settings.get("budgets", {})).items()}
        progress = Progress(cursor=cursor, budgets=budgets, is_loaded=True, **settings["notes"])
        parts = dict(settings["parts"])
        numbers = list(_numbers(opt.rules, settings["rules"]))
        saved = opt.snapshot()._replace(step=step, numbers=[n for *_, n in numbers])
        if version == 1:
            (twin := copy.copy(opt)).restore(saved)
            rules = [(home, twin.rules[r]) for home, r in zip(homes, opt.rule_of, strict=True)]
            stored = state_from_version_1(settings, stored, rules)
        windows = {
            i: tuple(Window(*w) for w in settings["windows"].get(dotted(homes[i].key), ours))
            for i, ours in opt.windows.items()
        }
    except _OtherRule:
        stored_for, used = _names(settings["rules"]), _names(_described(opt.rules))
        loading.mismatches.append(f"opt uses {used}, but the stored state is for {stored_for}")
        return
    except (Damaged, KeyError, TypeError, ValueError) as damage:
        raise ValueError(f"{loading.source} is damaged in its training state: {damage}") from None
    for (key, path, _), ours in zip(homes, opt.rule_of, strict=True):
        if key in loaded and (theirs := parts.get(dotted(key), 0)) != ours:
            loading.mismatches.append(
                f"{path} has opt.rules[{ours}], but its stored state is for rule {theirs}: give "
                "setup the same parts, in the same order"
            )
            return
    changes = {}
    for name, now, then in numbers:
        if callable(now) != (then is None):
            old, new = ("a schedule" if v is None or callable(v) else v for v in (then, now))
            loading.remarks.append(f"it was trained with {old} where opt has {new}, which stays")
        elif then not in (None, now):
            changes[f"{name}={then} where opt had {now}"] = True
    wanted = _state_places(homes, opt)
    found = {key: entry for key, entry in stored.items() if key[:2] == ("optimiser", "state")}
    counts = [place.content for key, place in wanted.items() if key[-1] == "count"]

    def finish() -> None:
        if changes:
            notify(
                f"{loading.source} sets {', '.join(changes)}. To change that, call "
                "flux.adjust(opt, ...) after flux.load."
            )
        if loading.mismatches:  # another model, which the stored best weights would not fit
            progress.patience = {}
        kept = opt.windows | {i: own for i, own in windows.items() if homes[i].key in loaded}
        opt.restore(saved._replace(counts=list(map(int, counts)), windows=kept, progress=progress))

    loading.then(finish)
    readers = loading.match(wanted, found)
    loading.write_all(wanted, {key: read for key, read in readers.items() if key[2:-1] in loaded})


def _budget(known: Any, **counts: Any) -> PlanBudget:
    calls = {int(key): None if call is None else int(call) for key, call in dict(known).items()}
    return PlanBudget(known=calls, **{name: int(count) for name, count in counts.items()})


def _homes(model: Tree, opt: OptimiserState) -> list[Place]:
    """Return the first place that holds each parameter."""
    opt.check_fits(parameters := Parameters(model))
    homes = {id(place.content): place for place in reversed(places(model))}
    return [homes[id(x)] for x in parameters.arrays]


def _state_places(homes: list[Place], opt: OptimiserState) -> dict[Key, Place]:
    found = {}
    for home, slots, count in zip(homes, opt.slots, opt.counts, strict=True):
        for name, array in [*enumerate(slots), ("count", np.array(count, np.int64))]:
            key = ("optimiser", "state", *home.key, str(name))
            found[key] = Place(key, f"the optimiser's entry {name} for {home.path}", array)
    return found


def _streams(model: Tree) -> list[tuple[Place, Any]]:
    return [(place, stream) for place in places(model) if (stream := stream_of(place.content))]


def _stage_random(loading: Loading, model: Tree, states: Any) -> None:
    np.random.PCG64().state = states["flux"]  # raises now, if it is going to
    loading.then(functools.partial(set_stream_state, states["flux"]))
    for place, stream in _streams(model):
        saved = states["layers"].get(name := dotted(place.key), {})
        if saved.get("bit_generator") == stream.state["bit_generator"]:
            copy.deepcopy(stream).state = saved
            loading.then(functools.partial(setattr, stream, "state", saved))
        elif place.path not in loading.unstored:
            loading.mismatches.append(f"the state of the random generator {name!r} is not stored")


class _OtherRule(Exception):
    pass


def _described(value: Any) -> Any:
    """Spell a rule for JSON. A schedule is code, so it stays with the program and is null here."""
    if isinstance(value, Rule):
        fields = {name: _described(field) for name, field in vars(value).items()}
        return {"rule": type(value).__name__, "fields": fields}
    if isinstance(value, tuple):
        return [_described(entry) for entry in value]
    return str(value) if isinstance(value, np.dtype) else None if callable(value) else value


def _numbers(value: Any, saved: Any, name: str = "") -> Iterator[tuple[str, Any, float | None]]:
    """Yield the name of each number or schedule in a rule, itself, and the number that is saved."""
    if isinstance(value, Rule):
        if not isinstance(saved, dict) or saved["rule"] != type(value).__name__:
            raise _OtherRule
        for name, field in vars(value).items():
            yield from _numbers(field, saved["fields"].get(name, _described(field)), name)
    elif isinstance(value, tuple):
        if not isinstance(saved, list) or len(saved) != len(value):
            raise _OtherRule
        for entry, its_saved in zip(value, saved, strict=True):
            yield from _numbers(entry, its_saved, name)
    elif isinstance(value, bool | np.dtype):
        if _described(value) != saved:
            raise _OtherRule  # such a setting decides what the slots mean
    elif callable(value) or isinstance(value, Real):
        yield name, value, saved if type(saved) in (int, float) else None


def _names(described: Any) -> str:
    if isinstance(described, list):
        return ", ".join(filter(None, map(_names, described)))
    if not isinstance(described, dict):
        return ""
    fields = described["fields"]
    flags = [f"{name}={value}" for name, value in fields.items() if isinstance(value, bool | str)]
    inside = filter(None, [_names(list(fields.values())), *flags])
    return f"{described['rule']}({', '.join(inside)})"
