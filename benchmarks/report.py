"""Measurements as Markdown."""

from collections.abc import Callable
from statistics import median

from contenders import CONTENDERS
from measure import Result, Samples
from suites import MAIN, SCALING, Suite
from targets import comparisons, import_comparison, mean_comparison

Results = dict[str, Result]
Cells = dict[str, str]

STEPS = "Milliseconds a step: median (fastest to slowest round)"
EPOCHS = "Seconds for the first epoch or the whole run, from an empty cache"


def sections(suite: Suite, results: Results, device: str, rate: float | None) -> list[str]:
    """Every section that has something to show."""

    def table_of(row: Callable[[str, Result], Cells]) -> str:
        return table({name: row(name, result) for name, result in results.items()})

    def ratio_row(name: str, result: Result) -> Cells:
        return ratio_cells(suite, name, result, device)

    def share_row(name: str, result: Result) -> Cells:
        floor = suite.workloads[name].flops / rate
        return by_contender(result.step, lambda times: f"{floor / median(times):.1%}")

    if suite is SCALING:
        body = table_of(lambda *each: growth_row(*each) | ratio_row(*each))
        return [f"## {suite.title}\n\n{body}"] if body else []

    ratios = table_of(ratio_row)
    if (mean := mean_comparison(suite, results, device)).ratio is not None:
        ratios += f"\n\nThe geometric mean of the first column is {mean.ratio:.2f}."
    bodies = {"Ratios": ratios, STEPS: table_of(step_row), EPOCHS: table_of(epoch_row)}
    if suite is MAIN:
        bodies |= {
            "Share of the matrix-product rate": table_of(share_row) if rate else "",
            "First step in seconds, with a cold and a warm cache": table_of(first_step_row),
            "Peak memory of the process in MiB": table_of(memory_row) if device == "cpu" else "",
        }
    found = [f"### {title}\n\n{body}" for title, body in bodies.items() if body]
    return [f"## {suite.title}", *found] if found else []


def progress(suite: Suite, name: str, result: Result, device: str) -> str:
    """One workload in a line, for whoever is waiting."""
    times = [f"{who} {number(1e3 * median(each))} ms" for who, each in result.step.items()]
    times += [f"{who} {number(sum(each))} s whole" for who, each in result.epoch.items()]
    times += [f"{who} cut off" for who in result.cut_off]
    ratios = [f"{title} {cell}" for title, cell in ratio_cells(suite, name, result, device).items()]
    return f"{name}: {'; '.join([*times, *ratios, *result.failures])}"


def step_row(_: str, result: Result) -> Cells:
    best = min(map(median, result.step.values()), default=None)

    def cell(times: list[float]) -> str:
        middle, low, high = (number(1e3 * pick(times)) for pick in (median, min, max))
        emphasis = "**" if median(times) == best else ""
        return f"{emphasis}{middle}{emphasis} ({low} to {high})"

    cut_off = {CONTENDERS[name].title: "cut off" for name in result.cut_off}
    return by_contender(result.step, cell) | cut_off


def epoch_row(_: str, result: Result) -> Cells:
    steps = {"Steps": str(max(map(len, result.epoch.values())))} if result.epoch else {}
    return steps | by_contender(result.epoch, lambda times: number(sum(times)))


def first_step_row(_: str, result: Result) -> Cells:
    cells = {}
    for name in result.step:
        contender = CONTENDERS[name]
        for state, seconds in (" cold", result.cold), (" warm", result.warm):
            if name in seconds:
                title = contender.title + (state if contender.compiled else "")
                cells[title] = number(median(seconds[name]))
    return cells


def growth_row(_: str, result: Result) -> Cells:
    def span(samples: Samples, unit: float) -> str:
        return " → ".join(number(median(each) / unit) for each in samples.values())

    return {"Milliseconds": span(result.step, 1e-3), "MiB": span(result.memory, 2**20)}


def memory_row(_: str, result: Result) -> Cells:
    return by_contender(result.memory, lambda peaks: f"{max(peaks) / 2**20:.0f}")


def ratio_cells(suite: Suite, name: str, result: Result, device: str) -> Cells:
    found = comparisons(suite, name, result, device).items()
    return {title: f"{each.ratio:.2f}" for title, each in found if each.ratio is not None}


def import_line(seconds: Samples) -> str:
    flux, numpy = (number(1e3 * median(seconds[module])) for module in ("flux", "numpy"))
    ratio = import_comparison(seconds).ratio
    return f"`import flux` ÷ `import numpy` = {flux} ms ÷ {numpy} ms = {ratio:.2f}"


def by_contender(samples: Samples, cell: Callable[[list[float]], str]) -> Cells:
    return {CONTENDERS[name].title: cell(values) for name, values in samples.items()}


def number(value: float) -> str:
    """Three significant figures, or the whole number."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(rows: dict[str, Cells]) -> str:
    columns = list(dict.fromkeys(title for cells in rows.values() for title in cells))
    if not columns:
        return ""
    lines = [["Workload", *columns], ["---", *["---:"] * len(columns)]]
    for name, cells in rows.items():
        lines.append([f"`{name}`", *(cells.get(title, "not run") for title in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
