"""Each fast path does what its Python does. CI also runs all tests once with none built."""

import dataclasses
import functools
import gc
import itertools
import pickle
import sys
import tracemalloc
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from support import require, run_python

import flux
from flux import fast_paths
from flux.core import borrowing
from flux.indexing import keys, views
from flux.numpy_api import shapes
from flux.ops.elementwise import _has_nan
from flux.ops.shapes import numpy_key
from flux.tree.flattening import Flattened
from flux.tree.parameters import _sorted_leaves
from flux.tree.unreachable_layers import is_inert

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


class Holder(flux.Layer):
    def __init__(self, held):
        self.held = held

    def __call__(self, x):
        return x


@pytest.fixture(autouse=True)
def built():
    require(fast_paths.built, "the fast paths, which `pip install -e .` builds")


def random_tree(rng, made, depth=0):
    """It has every kind of container, and ties, since it may use again what it has ``made``."""
    if made and rng.random() < 0.15:
        return made[rng.integers(len(made))]
    if depth == 4 or (depth and rng.random() < 0.3):
        leaves = [np.ones(2), np.ones((), complex), np.arange(3), 1.5, None, "a", np.tanh, rng]
        made.append(leaves[rng.integers(len(leaves))])
        return made[-1]
    a, b = (random_tree(rng, made, depth + 1) for _ in "ab")
    makers = [
        lambda: (a, b),
        lambda: [a, b],
        lambda: {"a": a, 1: b},
        lambda: OrderedDict(b=b),
        lambda: Pair(a, b),
        lambda: Record(a),
        lambda: SimpleNamespace(a=a),
        lambda: functools.partial(print, a, sep=b),
        lambda: Holder([a, b]),
        lambda: Holder(a).__call__,
        lambda: flux.Dense(1, 1),
    ]
    made.append(makers[rng.integers(len(makers))]())
    if type(made[-1]) is flux.Dense and rng.random() < 0.3:
        flux.freeze(made[-1])
    return made[-1]


def ids(objects):
    return [id(x) for x in objects]


def described(flat):
    lists = flat.leaves, flat.owners, flat.inner
    return [*map(ids, lists), flat.layout, flat.has_frozen, flat._in_layers]


@pytest.mark.parametrize("seed", range(4))
def test_trees_are_taken_apart_and_put_together_alike(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        flat, slow = Flattened(random_tree(rng, [])), object.__new__(Flattened)
        Flattened.__init__.__wrapped__(slow, flat.tree)
        assert described(flat) == described(slow)

        found, others, stateful = _sorted_leaves(flat.leaves)
        expected = _sorted_leaves.__wrapped__(flat.leaves)
        assert (list(found), others, ids(stateful)) == (
            [*expected[0]],
            expected[1],
            ids(expected[2]),
        )

        swaps = {key: np.zeros(1) for key in found if rng.random() < 0.5}
        leaves = flat.swapped(swaps)
        assert ids(leaves) == ids(Flattened.swapped.__wrapped__(flat, swaps))

        old, shares = flat.leaves + flat.inner, bool(rng.integers(2))
        parts = flat.parts(leaves, None, shares)
        slow_parts = Flattened.parts.__wrapped__(flat, leaves, None, shares)
        assert [(type(a), a is b) for a, b in zip(parts, old, strict=True)] == [
            (type(a), a is b) for a, b in zip(slow_parts, old, strict=True)
        ]
        assert ids(Flattened(parts[-1]).leaves) == ids(Flattened(slow_parts[-1]).leaves)

        assert flat.is_intact(parts) == Flattened.is_intact.__wrapped__(flat, parts)
        for part in parts:
            if isinstance(part, Holder):
                part.held = 0
                assert not flat.is_intact(parts)


def test_the_same_functions_are_taken_for_our_own():
    nameless = lambda x: x  # noqa: E731
    nameless.__module__ = None
    leaves = [flux.relu, flux.softmax, np.tanh, ids, nameless, flux.glorot_uniform(gain=2), 1.5]
    disguised = functools.wraps(flux.relu)(lambda x: x)
    leaves += [disguised, flux.checkpoint(disguised), flux.checkpoint(np.tanh)]
    assert [*map(is_inert, leaves)] == [*map(is_inert.__wrapped__, leaves)]
    assert [*map(is_inert, leaves)] == [True] * 3 + [False] * 7


def test_a_deep_tree_and_a_cycle_are_left_whole():
    deep = leaf = np.ones(1)
    for _ in range(300):
        deep = [deep]
    assert ids(Flattened(deep).leaves) == [id(leaf)]
    layer = Holder(leaf)
    layer.itself = layer
    copy = Flattened(layer).rebuilt([0])
    assert copy.itself is copy is not layer


@pytest.mark.parametrize("way", ["c", "python"])
def test_a_view_stays_locked_if_its_owner_was_locked_meanwhile(way, monkeypatch):
    if way == "python":
        monkeypatch.setattr(borrowing, "_set_writeable", borrowing._set_writeable.__wrapped__)
    owner = np.ones((4, 3))
    view = owner[:2]

    def locking(x):
        owner.flags.writeable = False
        return np.sum(x * x)

    np.testing.assert_array_equal(flux.gradient(locking, view)[0], 2 * view)
    assert not view.flags.writeable
    assert borrowing._thread.borrower.guards == []


def test_arrays_are_marked_alike():
    large, fixed = np.arange(40_000.0), np.ones(3)
    fixed.setflags(write=False)
    arrays = [large, large[:], large[::2], large.reshape(200, 200).T, large[:5], fixed, fixed[1:]]
    arrays += [np.ones(()), np.ones((0, 2)), np.frombuffer(bytearray(8)), np.ones((3, 4)).T]
    for given in [arrays, *([x] for x in arrays)]:
        for limit in borrowing._SMALL, borrowing._IN_FULL:
            assert borrowing._marks(given, limit) == borrowing._marks.__wrapped__(given, limit)


def test_a_full_mark_notices_one_element_a_shuffle_and_a_change_of_sign():
    x = np.random.default_rng(0).normal(size=(2 * borrowing._ROW_WORDS + 1, 6))
    marks = [borrowing._marks([x], borrowing._IN_FULL)]
    for key, values in [((5, 1), 0), ((-1, -2), 0), ([1, 2], x[[2, 1]]), (..., None)]:
        x[key] = -x if values is None else values
        marks.append(borrowing._marks([x], borrowing._IN_FULL))
        assert marks[-1] != marks[-2]


def outcome(f, *args):
    try:
        result = f(*args)
    except (IndexError, TypeError, ValueError) as error:
        return repr(error)
    links = result.links
    return result.node.primitive, result.shape, links and (links.is_array, links.probe)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f8", "c8"])
def test_nans_are_found_alike(dtype):
    for size, place in itertools.product([1, 7, 2000], [None, 0, -1]):
        x = np.ones(size, dtype) / 8
        x[slice(0) if place is None else place] = np.nan
        for form in x, x[::-1], x.astype(dtype), x[place or 0]:
            assert _has_nan(form) is _has_nan.__wrapped__(form) is (place is not None)


def test_keys_are_parsed_alike():
    rng = np.random.default_rng(0)
    bounds = [None, None, 0, 1, -1, 2, -9, 9, np.int8(2), np.uint64(2**63), 2**70, -(2**63), 1.0]
    others = [0, 1, -1, 3, -4, np.int64(1), np.uint8(2), True, 1.0, 2**70, None, None, ...]

    def entry():
        if rng.random() < 0.4:
            return slice(*(bounds[i] for i in rng.integers(len(bounds), size=3)))
        return others[rng.integers(len(others))]

    for shape in (), (0,), (3,), (3, 4), (2, 0, 3), (2,) * 9:
        x = flux.param(np.ones(shape))
        for _ in range(500):
            key = tuple(entry() for _ in range(rng.integers(4))) if rng.random() < 0.8 else entry()
            assert outcome(keys.getitem, x, key) == outcome(keys.getitem.__wrapped__, x, key)


def test_an_index_gives_the_same_key():
    entries = [None, 0, 3, range(0), range(2, 2), range(4), range(1, 9, 3), range(5, -1, -2)]
    for index in itertools.product(entries, repeat=2):
        assert numpy_key(index) == numpy_key.__wrapped__(index)


def test_reshapes_are_resolved_alike():
    for shape in (), (0, 2), (6,), (2, 1, 3):
        x = flux.param(np.ones(shape))
        for count in range(4):
            for new in itertools.product([-2, -1, 0, 1, 2, np.int8(3), 6], repeat=count):
                ways = shapes.reshape, shapes.reshape.__wrapped__
                fast, slow = (outcome(way, x, new[0] if count == 1 else new) for way in ways)
                assert fast == slow


def test_arguments_are_bound_as_python_binds_them():
    x = flux.param(np.ones((2, 3)))
    calls = [((x,), {"shape": 6}), ((), {"shape": 6, "a": x}), ((x, 6), {"order": "F"})]
    calls += [((x,), {"newshape": 6}), ((x, 6), {"shape": 6}), ((x, 6), {"other": 1}), ((), {})]
    for args, kwargs in calls:
        ways = shapes.reshape, shapes.reshape.__wrapped__
        fast, slow = (outcome(functools.partial(way, **kwargs), *args) for way in ways)
        assert fast == slow
    calls = [((x,), {"key": 0}), ((), {"key": 0, "x": x}), ((x, 0), {"key": 1}), ((x,), {})]
    for args, kwargs in [*calls, ((x, 0, 0), {}), ((x, 0), {"other": 1})]:
        ways = keys.getitem, keys.getitem.__wrapped__
        fast, slow = (outcome(functools.partial(way, **kwargs), *args) for way in ways)
        assert fast == slow


def test_a_view_has_its_links_where_the_c_expects_them():
    x = flux.param(np.ones((2, 3))) * 2
    view, probe = (row := x[0]).links.view, object()
    for links, expected in [
        (views.view_of(x, view, probe).links, views.Links(x, view, probe, is_array=True)),
        (x.links, views.Links(children=x.links.children)),
    ]:
        for name in views.Links.__slots__:
            found, wanted = getattr(links, name), getattr(expected, name)
            assert found is wanted or found == wanted == []
    assert x.links.children[0]() is row


PROGRAM = """
import pickle, sys
if sys.argv[2] == "python":
    sys.modules["flux.fast_paths._built"] = None
import numpy as np, flux

flux.seed(0)
hidden = flux.Dense(4, 6, flux.gelu), flux.Dropout(0.2), flux.LayerNorm(6)
model = flux.Chain(*hidden, flux.Dense(6, 3))
opt = flux.setup(flux.Adam(), model)

@flux.compile
def step(model, x, labels, scale):
    def loss(model):
        return flux.logitcrossentropy(model(x * scale / abs(scale)), labels)
    value, (grads,) = flux.withgradient(loss, model)
    flux.update(opt, model, grads)
    return value * scale

scales = 1, 2.5, 3, True, 2**63 - 1, -2**63, 2**70
batches = [(flux.randn32(5, 4), np.arange(5) % 3, scale) for scale in scales]
results = [step(model, *batch) for batch in batches * 2], flux.params(model), len(step._cache.plans)

@flux.compile
def filled(x):
    def fill(x):
        out, edge = np.zeros_like(x), x[0]
        for i in range(1, 4):
            out[i] = out[i - 1] * np.float64(0.5) + edge
            out[i, 1:-1] += out[i - 1][2:]
            out[i][0] -= out[i - 1, -1]
            out[:, i] *= 2
        return np.sum(out**2)
    return flux.withgradient(fill, x)

results += tuple(filled(flux.randn32(4, n)) for n in (5, 5, 128, 128))

@flux.compile
def attend(keys, seen, x, t):
    for _ in range(2):
        keys[t] = x = np.tanh(x)
        x = x + keys[: t + 1].sum(axis=0)
    return x, np.concatenate([seen, x[None]])

keys, seen, x = np.zeros((12, 4), np.float32), flux.randn32(2, 4), flux.randn32(4)
for t in range(2, 12):
    x, seen = attend(keys, seen, x, t)
results += keys, seen, len(attend._cache.plans)
pickle.dump((flux.fast_paths.built is None, results), open(sys.argv[1], "wb"))
"""


def test_training_needs_the_same_plans_and_gives_the_same_bits(tmp_path, native):
    found = {}
    for way in "c", "python":
        run_python("-c", PROGRAM, tmp_path / way, way)
        is_python, found[way] = pickle.loads((tmp_path / way).read_bytes())
        assert is_python == (way == "python")
    np.testing.assert_equal(found["c"], found["python"])


def test_no_reference_is_leaked_or_lost(native):
    model = flux.Chain(flux.Dense(3, 4, flux.relu), Holder({"unused": [1]}), flux.Dense(4, 2))
    opt, x, labels = flux.setup(flux.Adam(), model), flux.randn32(5, 3), np.arange(5) % 2

    def loss(model, x, labels):
        y = model(x * 1.5)
        scratch = np.zeros_like(y, shape=(5, 200))
        scratch[0, :2], scratch[1, :2] = y[0], y[1]
        scratch[1][0] += scratch[0, 1] * np.float32(2)
        y[1:] *= scratch[1:, :2]
        return flux.logitcrossentropy(y, labels)

    @flux.compile
    def step(model, x, labels):
        flux.update(opt, model, flux.gradient(lambda m: loss(m, x, labels), model)[0])

    @flux.compile
    def note(log, x, t):
        log[t] = y = x[0] * 2
        return log[:t].sum(axis=0) + y

    log = np.zeros((9, 3), np.float32)

    def run(count):
        for i in range(count):
            step(model, x, labels)
            note(log, x[: 2 + i % 4], 2 + i % 4)
            flux.train_step(loss, model, (x, labels), opt)
        gc.collect()
        watched = [model, *model.layers, *flux.params(model), x, x.dtype, labels, flux.relu, log]
        watched.append(loss)
        return [*map(sys.getrefcount, watched)], tracemalloc.get_traced_memory()[0]

    run(5)
    tracemalloc.start()
    try:
        (counts, memory), (later_counts, later_memory) = run(20), run(300)
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    assert later_memory - memory < 300 * 16  # less than the smallest object, for each step


def test_a_box_has_its_slots_where_the_c_expects_them():
    box = flux.core.box.Box("inner", "node", "trace")
    assert (box.inner, box.node, box.trace_, box.links) == ("inner", "node", "trace", None)


def test_a_build_of_older_c_is_not_used(monkeypatch):
    assert fast_paths._load() is fast_paths.built
    monkeypatch.setattr(fast_paths.built, "CHECKSUM", fast_paths.built.CHECKSUM + 1)
    assert fast_paths._load() is None
