"""Seeded random programs in plain NumPy, and the checks that they must pass.

A program is a list of expressions, so a failure prints as code that can be pasted. Run this file
as ``python tests/support/random_programs.py FIRST LAST`` to try more seeds than the suite does.
"""

import math
import sys
import warnings
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

import flux
from flux.core.box import is_differentiated
from flux.layers.embedding import CheckToken
from flux.ops.checks import CheckFinite, check_comparable
from flux.ops.elementwise import UFUNCS
from flux.ops.products import affine
from flux.ops.random import uniform
from flux.ops.windows import FirstMax, Windows


def assigned(x, key, values):
    is_float = x.dtype.kind in "fc"
    lifts = is_differentiated(values) and not is_differentiated(x)
    x = np.array(x, like=values) if lifts and is_float else np.copy(x)
    x[key] = values if is_float else flux.detach(values)
    return x


NAMES = {"np": np, "flux": flux, "inf": np.inf, "nan": np.nan, "assigned": assigned}
NAMES |= {"affine": affine, "uniform": uniform, "check_finite": CheckFinite(None)}
NAMES |= {"check_comparable": check_comparable, "FirstMax": FirstMax, "Windows": Windows}
NAMES |= {"CheckToken": CheckToken}


class Operation(NamedTuple):
    """An expression in ``{x}``, and in whatever else a ``Builder`` can draw to suit that."""

    template: str
    rounds: bool = False
    """Whether two right implementations may differ in their last digits."""
    jumps: bool = False
    """Whether the last digit of an operand can change the result altogether."""


def _operations():
    exact = "add subtract multiply divide negative positive absolute fabs conjugate square sqrt"
    exact = [*exact.split(), "maximum", "minimum"]
    for ufunc, row in UFUNCS.items():
        name = ufunc.__name__
        jumps = not row.differentiable or name in (
            "sign",
            "remainder",
            "fmod",
            "copysign",
            "heaviside",
        )
        operands = "{x}" if ufunc.nin == 1 else "{y}, {x}"
        yield Operation(f"np.{name}({operands})", not jumps and name not in exact, jumps)
    for name in "sum", "prod", "mean", "var", "max", "min", "any", "all", "argmax", "argmin":
        axis = "{axis}" if name.startswith("arg") else "{axes}"
        template = f"np.{name}({{x}}, {axis}, keepdims={{flag}})"
        yield Operation(template, name in ("sum", "prod", "mean", "var"), name.startswith("a"))
    for template in (
        *("{x} + {y}", "{x} * {y}", "{x} - {y}", "flux.relu({x})", "np.copy({x})"),
        *("np.real({x} + 1j)", "np.imag({x} + 1j)", "np.full_like({x}, {number})"),
        *("np.transpose({x}, {order})", "np.reshape({x}, {reshaped})", "{x}[{slices}]"),
        *("np.broadcast_to({x}, {wider})", "{x}[{lookup}]", "{x}[{mask}]"),
        *("assigned({x}, np.s_[{slices}], {fill})", "assigned({x}, np.s_[{lookup}], {fill})"),
        *("assigned({x}, {mask}, {number})", "np.where({mask}, {y}, {x})"),
        *("np.concatenate([{x}, {twin}, {x}], {axis})", "np.stack([{twin}, {x}], -1)"),
        *("(check_finite({x}), {x} * 2)[1]", "{x} * uniform(np.shape({x}), {x}, rng=7)"),
        *("(check_comparable({x}), -{x})[1]", "FirstMax(({axis} % {x}.ndim,))({x})"),
        "Windows({window})({x})",
        *("flux.gather({x}, {rows})", "{x}[CheckToken(len({x}))({rows})]"),
    ):
        yield Operation(template)
    for template in (
        *("{x} @ {right}", "{left} @ {x}", "np.tanh({x} @ {right} + 1)", "{x} ** 2"),
        *("np.sum({x} * {y}, {axes})", "affine({x}, {weight}, {bias})", "flux.sigmoid({x})"),
        *("flux.softmax({x})", "flux.logitcrossentropy(1 * {x}, {labels})"),
        *("flux.softplus(flux.gelu({x}))", "flux.gelu_erf({x})", "flux.conv({x}, {kernel})"),
        "flux.normalise({x}, {axis}, 1)",
    ):
        yield Operation(template, rounds=True)
    for fold in "add", "mul", "max":
        yield Operation(f"flux.scatter('{fold}', {{x}}, {{rows}}, len({{x}}), 0.5)", rounds=True)
    yield Operation("{x}.astype('{dtype}')", jumps=True)
    yield Operation("{x}.astype('f4')")
    yield Operation("np.where({x} > {y}, {x}, {number})", jumps=True)


OPERATIONS = list(_operations())
DTYPES = ["f4"] * 7 + ["f8"] * 5 + ["i8", "i8", "i4", "i1", "u1", "u2", "u8", "?", "?", "f2", "c8"]
SIZES = [0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 5, 7, 7, 16, 17, 33]
LARGE = [(70_001,), (301, 259), (9001, 10), (3, 30_011), (37, 41, 67), (2, 5003, 7), (129, 64)]
SPECIALS = [np.nan, np.inf, -np.inf, 0, 1, -1]


class Step(NamedTuple):
    name: str
    code: str
    rounds: bool


@dataclass
class Program:
    seed: int
    inputs: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    rounded: set = field(default_factory=set)
    """The float values that depend on a step that rounds."""

    def __call__(self, inputs, run=None):
        values = dict(inputs)
        with np.errstate(all="ignore"):
            for step in self.steps:
                values[step.name] = run(step, values) if run else eval(step.code, NAMES, values)
        return [values[name] for name in self.outputs]

    def __str__(self):
        inputs = (f"# {n}: {x.dtype}{x.shape}, strides {x.strides}" for n, x in self.inputs.items())
        steps = (f"{step.name} = {step.code}" for step in self.steps)
        return "\n".join([f"seed {self.seed}", *inputs, *steps, f"return {self.outputs}"])

    @property
    def floats(self):
        return {name: x for name, x in self.inputs.items() if x.dtype.kind == "f"}

    def loss(self, floats):
        """Return one number that bends with every output, each element in its own way."""
        outputs = self(self.inputs | floats)
        phases = (np.arange(np.size(y)).reshape(np.shape(y)) for y in outputs)
        return sum(np.sum(np.sin(y + phase)) for y, phase in zip(outputs, phases, strict=True))


def random_program(seed, smooth=False):
    """Draw a program. Consecutive seeds feature each operation in turn.

    A ``smooth`` one is in float64, and keeps clear of the kinks and poles that spoil differences.
    """
    builder = Builder(seed, smooth)
    for place in range(builder.rng.integers(2, 8)):
        operation = OPERATIONS[seed % len(OPERATIONS)] if place == 1 else builder.pick(OPERATIONS)
        for attempt in range(40):
            if builder.try_step(operation, afresh=attempt > 3):
                break
    if not builder.program.steps:
        builder.try_step(Operation("np.sin({x})", rounds=True), afresh=True)
    return builder.finish()


class Builder:
    """Grows a program by trial: a step stays if NumPy can run it. Each field has a method."""

    def __init__(self, seed, smooth):
        self.rng = np.random.default_rng(seed)
        self.smooth = smooth
        self.program = Program(seed)
        self.values = {}
        self.rounded = self.program.rounded
        self.is_large = not smooth and self.rng.random() < 0.25

    def try_step(self, operation, afresh):
        before = dict(self.values)
        known = [step.name for step in self.program.steps]
        self.subject = self.pick(known[-2:]) if known and not afresh else self.array(self.shape())
        self.like = np.asarray(self.values[self.subject])
        try:
            code = operation.template.format_map(self)
            with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
                result = eval(code, NAMES, self.values)
                is_fit = self.is_fit(operation, code, result)
        except (ArithmeticError, IndexError, TypeError, ValueError, Warning):
            is_fit = False
        if not is_fit:
            self.values = before
            return False
        name = f"v{len(self.values)}"
        self.values[name] = result
        if result.dtype.kind in "fc" and (operation.rounds or result.dtype.kind == "c"):
            self.rounded.add(name)
        self.program.steps.append(Step(name, code, name in self.rounded))
        if result.dtype.kind in "fc" and self.rounded & operands_of(code):
            self.rounded.add(name)
        return True

    def is_fit(self, operation, code, result):
        operands = {name: self.values[name] for name in operands_of(code)}
        if not isinstance(result, np.ndarray | np.generic) or result.size > 300_000:
            return False
        if self.smooth:
            return result.dtype == np.float64 and self.is_gentle(operation, code, operands, result)
        if any(x.dtype.kind == "c" for x in operands.values()) and (
            operation.rounds or "abs" in code or not np.isfinite(result).all()
        ):
            return False  # the library's own business, and too wild at its branch cuts to compare
        if "signbit" in code and (np.isnan(self.like) | (self.like == 0)).any():
            return False  # NumPy itself gives these either sign
        if any(name in code for name in ("affine", "flux.", "**")) and self.like.dtype.kind != "f":
            return False
        if "prod" in code and self.like.dtype.kind == "f" and self.like.size > 20 * result.size:
            return False  # where it overflows depends on the order
        is_wave = code.startswith(("np.sin(", "np.cos(", "np.tan("))
        jumps = operation.jumps or (is_wave and (abs(self.like) > 1000).any())
        return not (jumps and self.rounded & operands.keys())

    def is_gentle(self, operation, code, operands, result):
        nudges = {
            name: 1e-3 * self.rng.choice([-1, 1], x.shape) * self.rng.uniform(0.5, 1, x.shape)
            for name, x in operands.items()
            if x.dtype.kind == "f"
        }
        up, down = (
            eval(code, NAMES, operands | {n: operands[n] + sign * d for n, d in nudges.items()})
            for sign in (1, -1)
        )
        is_flat = np.array_equal(up, down) and (result.size > 0 or operation.jumps)
        return (
            not is_flat and (abs(result) < 30).all() and (abs(up + down - 2 * result) < 2e-5).all()
        )

    def finish(self):
        program = self.program
        names = [step.name for step in program.steps]
        read = set().union(*(operands_of(step.code) for step in program.steps))
        program.inputs = {n: x for n, x in self.values.items() if n in read and n not in names}
        program.outputs = [name for name in names if name not in read or self.rng.random() < 0.2]
        return program

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self):
        if self.is_large:
            return self.pick(LARGE)
        sizes = SIZES[:-3] if self.smooth else SIZES
        return tuple(self.pick(sizes) for _ in range(self.pick([0, 1, 1, 2, 2, 2, 3, 3, 4])))

    def array(self, shape, dtype=None):
        dtype = np.dtype("f8" if self.smooth else dtype or self.pick(DTYPES))
        x = self.rng.normal(size=shape)
        if self.smooth and self.rng.random() < 0.5:
            x = self.pick([0.2, 1.2]) + 0.6 * self.rng.random(shape)  # for functions with a domain
        elif dtype.kind == "c":
            x = x + 1j * self.rng.normal(size=shape)
        elif dtype.kind != "f":
            x = self.rng.integers(0, 2 if dtype.kind == "b" else self.pick([4, 200]), shape)
            x = x - 2 * (dtype.kind == "i")
        elif not self.smooth and self.rng.random() < 0.3:
            is_special = self.rng.random(shape) < 3 / (6 + math.prod(shape))
            x = np.where(is_special, self.rng.choice(SPECIALS, shape), x)
        return self.add_input(np.asarray(x).astype(dtype))

    def add_input(self, x):
        layout = self.rng.integers(8) if x.ndim else None
        if layout == 0:
            x = np.asfortranarray(x)
        elif layout == 1:
            x = np.flip(np.flip(x).copy())
        elif layout == 2:
            x = np.repeat(x, 2, axis=-1)[..., ::2]
        elif layout == 3 and not self.smooth:
            x = np.broadcast_to(x[:1].copy(), x.shape)
        name = f"v{len(self.values)}"
        self.values[name] = x
        return name

    def kin(self, shape):
        """Name a value of this shape, old or new, most often of the subject's dtype."""
        known = [n for n, x in self.values.items() if x.shape == shape and x.dtype.kind == "f"]
        if known and self.rng.random() < 0.5:
            return self.pick(known)
        return self.array(shape, self.like.dtype if self.rng.random() < 0.8 else None)

    def indices(self, size, shape):
        dtype = self.pick(["i8", "i8", "i8", "i4", "u8"])
        return self.add_input(self.rng.integers(-size * (dtype != "u8"), size, shape, dtype))

    def __getitem__(self, field):
        return getattr(self, field)()

    def x(self):
        return self.subject

    def y(self):
        if self.rng.random() < 0.25:
            return self.number()
        shape = self.like.shape[self.pick([0, 0, 0, 1, 2]) :]
        return self.kin(tuple(size if self.rng.random() < 0.8 else 1 for size in shape))

    def twin(self):
        return self.kin(self.like.shape)

    def fill(self):
        return self.kin(self.pick([(), self.like.shape[-1:], self.like.shape[1:]]))

    def number(self):
        return self.pick(["0.1", "2", "(-3)", "0", "1.5", "0.1", "2", "True", "inf", "nan"])

    def flag(self):
        return self.pick([False, True])

    def dtype(self):
        # NumPy leaves it to the processor what a float that does not fit an integer becomes.
        fits = self.like.dtype.kind != "f" or ((self.like >= 0) & (self.like < 100)).all()
        return self.pick(DTYPES if fits else ["f2", "f4", "f8", "?", "c8"])

    def axis(self):
        return int(self.rng.integers(-self.like.ndim, self.like.ndim))

    def axes(self):
        return self.pick([None, *[tuple(a for a in range(self.like.ndim) if self.flag())] * 3])

    def order(self):
        return self.rng.permutation(self.like.ndim).tolist()

    def reshaped(self):
        sizes = [self.like.shape[axis] for axis in self.order()]
        return self.pick([sizes, [-1], [*sizes[:1], -1], [-1, 1, *sizes[:1]]])

    def wider(self):
        return (*[3] * self.flag(), *(4 if size == 1 else size for size in self.like.shape))

    def slices(self):
        choices = [":", ":", "::-1", "1:", ":-1", "::2", "-2::-3", "0", "-1", "None, :", "2:2"]
        return ", ".join(self.pick(choices) for _ in self.like.shape) or "..."

    def lookup(self):
        shape = self.pick([(), (1,), (6,), (19,), (3, 5), (0,), (1201,) if self.is_large else (2,)])
        axis = self.rng.integers(self.like.ndim)
        return ", ".join(
            self.indices(size, shape[self.flag() :] if i != axis else shape)
            if i == axis or self.rng.random() < 0.3
            else self.pick([":", ":", "::-2", "0"])
            for i, size in enumerate(self.like.shape)
        )

    def rows(self):
        return self.add_input(self.rng.integers(len(self.like), size=len(self.like)))

    def window(self):
        _, *space, _ = self.like.shape
        sizes = tuple(int(self.rng.integers((length + 1) // 2)) % 3 + 1 for length in space)
        stride, dilation = (tuple(self.pick([1, 2]) for _ in space) for _ in range(2))
        return f"{sizes}, {stride}, {dilation}"

    def kernel(self):
        _, *space, channels = self.like.shape
        sizes = tuple(int(self.rng.integers(1, 4)) for _ in space)
        weight = self.array((*sizes, channels, self.pick([1, 3, 17])), self.like.dtype)
        return f"{weight}, stride={self.pick([1, 2])}, padding={self.pick([0, 1, 2])}"

    def mask(self):
        return self.add_input(np.asarray(self.rng.random(self.like.shape) < 0.5))

    def right(self):
        inner, outer = self.like.shape[-1], self.pick(SIZES)
        return self.kin(self.pick([(inner,), (inner, outer), (inner, outer), (2, 1, inner, outer)]))

    def left(self):
        return self.kin((*self.like.shape[:-2], self.pick(SIZES), self.like.shape[-2]))

    def weight(self):
        _, inner = self.like.shape
        return self.array((inner, 5), self.like.dtype)

    def bias(self):
        return self.array((5,), self.like.dtype)

    def labels(self):
        rows, classes = self.like.shape
        return self.add_input(self.rng.integers(classes, size=rows))


def operands_of(code):
    return {name for name in compile(code, "", "eval").co_names if name[1:].isdigit()}


def rounding_noise(program, expected):
    """Measure how far each output moves when steps that round are off by a few last digits.

    This gives each element a tolerance of its own: none at all where the arithmetic is exact.
    """

    def shaken(x, ulps):
        if x.dtype.kind not in "fc":
            return x
        shift = sign * ulps * rng.choice([-1, 1], x.shape) * rng.uniform(0.5, 1.5, x.shape)
        moved = np.where(x == 0, x.dtype.type(0) * shift, x + shift * np.spacing(abs(x)))
        return np.where(np.isfinite(x), moved, x).astype(x.dtype)

    def run(step, values):
        if not step.rounds:
            return eval(step.code, NAMES, values)
        operands = {name: values[name] for name in sorted(operands_of(step.code))}
        if trial >= 2:  # this shows cancellation, but by chance may undo the result's own shift
            operands = {name: shaken(x, 2) for name, x in operands.items()}
        result = eval(step.code, NAMES, operands)
        terms = max(x.size for x in operands.values()) / max(result.size, 1)
        is_shared = any(name in step.code for name in ("softmax", "normalise", "conv"))
        terms *= max(result.shape, default=1) if is_shared else 1
        return shaken(result, 2 + math.sqrt(terms))

    noise = [  # a last digit at least, since the shifts of several steps may cancel by chance
        distance(np.nextafter(abs(y), np.inf), abs(y)) if name in program.rounded else 0
        for name, y in zip(program.outputs, expected, strict=True)
    ]
    for trial in range(8):
        rng, sign = np.random.default_rng(trial // 2), (-1) ** trial
        for i, y in enumerate(program(program.inputs, run)):
            noise[i] = np.maximum(noise[i], distance(y, expected[i]))
    return noise


def distance(a, b):
    """Return ``|a - b|``: zero for two NaNs, and infinite for one."""
    with np.errstate(all="ignore"):
        is_same = (a == b) | ((a != a) & (b != b))
        gap = abs(a.astype(complex) - b) if a.dtype.kind in "fc" else np.inf
        return np.where(is_same, 0, np.where(np.isnan(gap), np.inf, gap))


def tracked_run(program):
    """Run eagerly, with every float input tracked."""
    results = []

    def keep(floats):
        results.extend(map(flux.detach, program(program.inputs | floats)))
        return floats["anchor"]

    flux.gradient(keep, program.floats | {"anchor": np.zeros(())})
    return results


def check_values(programs):
    """Insist that compiled = eager = NumPy. One call takes all, to start the compiler less."""
    together = flux.compile(lambda inputs: [p(x) for p, x in zip(programs, inputs, strict=True)])
    for program, compiled in zip(programs, together([p.inputs for p in programs]), strict=True):
        expected = program(program.inputs)
        with np.errstate(all="ignore"):
            noise = rounding_noise(program, expected)
        for way, results in ("compiled", compiled), ("eager", tracked_run(program)):
            for name, got, want, slack in zip(
                program.outputs, results, expected, noise, strict=True
            ):
                where = f"{way} {name} of {program}"
                assert (got.shape, got.dtype) == (want.shape, want.dtype), where
                wrong = distance(np.asarray(got), want) > 8 * slack
                assert not wrong.any(), f"{got[wrong][:4]} is not {want[wrong][:4]} in {where}"


def _direction(program):
    rng = np.random.default_rng(program.seed)
    return {name: rng.normal(size=x.shape) for name, x in program.floats.items()}


def _dot(a, b):
    return sum(np.sum(a[name] * b[name]) for name in a)


def derivatives(program, inputs):
    """Return the gradient, and the gradient of its component along a fixed direction."""

    def slope(floats):
        return _dot(flux.gradient(program.loss, floats)[0], _direction(program))

    program = replace(program, inputs=inputs)
    return tuple(flux.gradient(f, program.floats)[0] for f in (program.loss, slope))


def check_against_differences(program):
    def difference(f, h=1e-6):
        up, down = (f({n: x + t * v[n] for n, x in program.floats.items()}) for t in (h, -h))
        return (up - down) / (2 * h)

    v = _direction(program)
    first, second = derivatives(program, program.inputs)
    assert_near(_dot(first, v), difference(program.loss), 1e-5, program)
    for name in second:
        bend = difference(lambda floats, name=name: flux.gradient(program.loss, floats)[0][name])
        assert_near(second[name], bend, 1e-5, program)
    assert_near(flux.jvp(program.loss, program.floats, v)[1], _dot(first, v), 1e-10, program)
    for name, bend in flux.hvp(program.loss, program.floats, v).items():
        assert_near(bend, second[name], 1e-10, program)


def check_compiled_derivatives(programs):
    together = flux.compile(lambda xs: list(map(derivatives, programs, xs)))
    for program, orders in zip(programs, together([p.inputs for p in programs]), strict=True):
        for got, want in zip(orders, derivatives(program, program.inputs), strict=True):
            for name in want:
                assert_near(got[name], want[name], 1e-10, program)


def assert_near(got, want, tolerance, program):
    atol = tolerance * np.max(np.abs(want), initial=1)
    np.testing.assert_allclose(got, want, 0, atol, equal_nan=False, err_msg=str(program))


if __name__ == "__main__":
    for seeds in np.array_split(range(*map(int, sys.argv[1:])), 20):
        check_values([random_program(int(seed)) for seed in seeds])
        smooth = [random_program(int(seed), smooth=True) for seed in seeds]
        check_compiled_derivatives(smooth)
        for program in smooth:
            check_against_differences(program)
