"""Random programs of views, aliases and writes, and their comparison with NumPy."""

import copy
import random
import warnings
from typing import NamedTuple

import numpy as np

import flux

# In a template, a and b are variables, n is a new one, i and j are axes of a, and k is an index.
SHARING = """
    {a}; {a}.conj(); {a}.conjugate(); {a}.real; np.real({a}); np.real_if_close({a})
    np.asarray({a}, like={a}); np.asanyarray({a}, like={a}); np.array({a}, copy=None, like={a})
    np.ascontiguousarray({a}, like={a}); {a}.astype(float, copy=False); {a}.view()
    {a}.astype(float, order="K", copy=False); {a}.astype(float, order="C", copy=False)
    {a}.T; {a}.mT; {a}.swapaxes({i}, {j}); np.moveaxis({a}, {i}, {j}); np.rollaxis({a}, {i})
    {a}.ravel(); {a}.ravel("F"); {a}.reshape(-1); {a}.reshape(-1, 2); {a}.reshape(3, -1)
    {a}.reshape({a}.shape[::-1]); {a}.reshape(-1, order="F"); {a}.reshape(()); {a}.squeeze()
    np.expand_dims({a}, 0); np.atleast_1d({a}); np.atleast_2d({a}); np.atleast_3d({a})
    {a}[{k}]; {a}[{k}]; {a}[{k}]; {a}[{k}]; {a}[...]; {a}[()]; {a}[None]; next(iter({a}))
    np.flip({a}); np.flip({a}, {i}); np.rot90({a}); np.array_split({a}, 2, {i})[0]
    np.einsum("...", {a}); np.einsum("ij->ji", {a}); np.einsum("ii->i", {a}); {a}.diagonal()
    np.diag({a}); np.broadcast_to({a}, (2, *{a}.shape)); np.broadcast_arrays({a}, 1.0)[0]
    np.lib.stride_tricks.sliding_window_view({a}, 2, {i}); np.meshgrid({a}, copy=False)[0]
    np.diff({a}, 0); np.linalg.matrix_power({a}, 1); np.nan_to_num({a}, copy=False)
"""
COPYING = """
    {a} * 2; +{a}; np.sin({a}); {a} + {b}; {a} * {b} / 4; {a} @ {b} / 8; np.conj({a}); {a} ** 1
    {a}.copy(); {a}.copy("F"); np.copy({a}); {a}.flatten(); {a}.astype(float)
    np.array({a}, like={a}); np.zeros_like({a}); np.full_like({a}, 2); np.zeros((), like={a})
    {a}.sum({i}); {a}.sum(()); {a}.mean({i}, keepdims=True); {a}.sum(); np.cumsum({a}, {i})
    np.where(True, {a}, {b}); np.clip({a}, None, 1e9); np.dot({a}, 1.0); np.nan_to_num({a})
    {a}[[0, -1]]; {a}[:, [1, 0]]; {a}[..., [0]]; np.take({a}, [1, 0], {i}); np.take({a}, 0)
    np.concatenate([{a}]); np.concatenate([{a}, {b}], {i}); np.stack([{a}, {b}], {i})
    np.delete({a}, 0, {i}); np.delete({a}, [0, 1], {i}); np.insert({a}, 1, 0.5, {i})
    np.pad({a}, 0); np.pad({a}, 1); np.roll({a}, 0); np.roll({a}, 1, {i}); np.tile({a}, 1)
    np.repeat({a}, 1, {i}); np.resize({a}, {a}.shape); np.block([{a}]); np.tril({a})
    copy.copy({a}); copy.deepcopy({a}); np.full((2, 3), 0.5, order="F", like={a})
    np.einsum("ij,kj->ki", {a}, {b}) / 8; np.einsum("...,...", {a}, {b}); np.diff({a}, axis={i})
"""
WRITING = """
    {a} *= 1.5; {a} += 1; {a} += {b}; {a} -= np.sin({b}); {a} *= np.cos({b}); {a}[...] = {b}
    {a}[{k}] = 0.5; {a}[{k}] = {b}.sum() / 8; {a}[{k}] += 1; {a}[{k}] *= np.cos({b})
    {a}[[0]] = 0.25; {a}[..., [-1, 0]] *= 2; {a}.fill(0.75); {a}.T[{k}] = 0
    {a}.reshape(-1)[0] = 0; {a}.ravel()[-1] += 1; np.put({a}, 0, 2.0); np.fill_diagonal({a}, 1)
    np.copyto({a}, +{b}); np.add.at({a}.__imul__(1), 0, 1.0); np.multiply({b}, 0.5, out={a})
    np.cumsum({a}, {i}, out={a}); {b}.sum(0, None, {a}); np.clip({b}, None, 1e9, out={a})
"""
INDICES = "0; -1; 1:; :2; ::2; ::-1; :, 0; :, 1:; ..., ::2; 0, ...; 1, 1; 0, 0, ...; 1:3, :2"
SHAPES = [(), (), (4,), (2, 3), (2, 3), (3, 3), (4, 2), (2, 3, 2), (24, 24)]
LAYOUTS = [
    lambda x: x.copy(),
    lambda x: x.copy("F"),
    lambda x: np.stack([x, x], -1)[..., 0],
    lambda x: np.stack([x, x]).copy("F")[1, ...],
    lambda x: np.array(np.flip(x))[(*[slice(None, None, -1)] * x.ndim, ...)],
    lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0) if x.ndim else x.copy(),
]


def choices(table):
    return [entry.strip() for line in table.strip().splitlines() for entry in line.split(";")]


class Program(NamedTuple):
    seed: int
    lines: list[str]
    names: list[str]
    values: list[np.ndarray]
    layouts: list

    def __str__(self):
        arguments = [(x.shape, x.strides) for x in self.arguments()]
        return "\n".join([f"# seed {self.seed}, on {arguments}", *self.lines])

    def arguments(self, shift=0.0):
        pairs = zip(self.layouts, self.values, strict=True)
        return [lay(np.asarray(x + shift * direction(x))) for lay, x in pairs]

    def __call__(self, x, y):
        """Return a number that depends on every variable, and those."""
        scope = {"np": np, "copy": copy, "x": x, "y": y}
        del x, y
        exec("\n".join(self.lines), scope)
        found = [scope[name] for name in self.names]
        return sum(np.sum(v * direction(v)) for v in found), *found


def direction(x):
    return np.cos(np.arange(x.size)).reshape(x.shape)


def random_program(seed, length=8):
    """Draw lines, and keep those that NumPy accepts."""
    rng = random.Random(seed)
    shapes = [first := rng.choice(SHAPES), rng.choice([first, *SHAPES])]
    values = [np.random.default_rng([seed, i]).uniform(0.5, 1.5, s) for i, s in enumerate(shapes)]
    program = Program(seed, [], ["x", "y"], values, rng.choices(LAYOUTS, k=2))
    while len(program.lines) < length:
        names = program.names
        a, new = rng.choice([*names, names[-1]]), rng.choice([*names, *"uvw" * len(names)])
        (table,) = rng.choices([SHARING, COPYING, WRITING], [2, 1, 1.5])
        line = rng.choice(choices(table)).format(
            a=a,
            b=rng.choice(names),
            i=rng.randint(-1, 1),
            j=rng.randint(-1, 1),
            k=rng.choice(choices(INDICES)),
        )
        if table is not WRITING:
            line, names = f"{new} = {line}", [*(name for name in names if name != new), new]
        longer = program._replace(lines=[*program.lines, line], names=names)
        if is_valid(longer):
            program = longer
    return program


def is_valid(program):
    with warnings.catch_warnings(action="error"):
        try:
            loss, *found = program(*program.arguments())
        except (ValueError, IndexError, TypeError, AttributeError, Warning):
            return False
    return abs(loss) < 1e4 and all(0 < x.size < 3000 for x in found)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9, strict=True)


def check_gradient(program, staged=lambda f: f):
    arguments = program.arguments()
    values, grads = staged(lambda x, y: flux.withgradient(program.__call__, x, y))(*arguments)
    assert_same(values, program(*program.arguments()))
    assert_same(arguments, program.arguments())
    ahead, behind = (program(*program.arguments(shift))[0] for shift in (1e-6, -1e-6))
    slope = sum(np.sum(g * direction(g)) for g in grads)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-4, atol=1e-4)


def check_tangent(program):
    arguments = program.arguments()
    values, tangents = flux.jvp(lambda xs: program(*xs), arguments, [*map(direction, arguments)])
    assert_same(values, program(*program.arguments()))
    assert_same(arguments, program.arguments())
    ahead, behind = (program(*program.arguments(shift))[0] for shift in (1e-6, -1e-6))
    np.testing.assert_allclose(tangents[0], (ahead - behind) / 2e-6, rtol=1e-4, atol=1e-4)


def check_compiled_gradient(program):
    check_gradient(program, flux.compile)


def check_compiled(program):
    ours, numpys = program.arguments(), program.arguments()
    if program.seed % 4 == 0 and ours[0].shape == ours[1].shape:  # arguments that overlap
        ours[1], numpys[1] = ours[0][...], numpys[0][...]
    found, expected = flux.compile(program.__call__)(*ours), program(*numpys)
    assert_same([*found, *ours], [*expected, *numpys])
    for x in *ours, *numpys:
        x += 1  # which the views among the results must show
    assert_same(found, expected)


def is_refused(check, program):
    """Run a check, and tell whether flux said that it cannot know the result."""
    try:
        check(program)
    except Exception as error:
        if isinstance(error, ValueError) and "order in memory" in str(error):
            return True
        error.add_note(str(program))
        raise
    return False
