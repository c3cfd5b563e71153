"""Measurements as Markdown."""

from collections.abc import Callable
from statistics import median

from contenders import CONTENDERS
from measure import Result, Samples
from targets import Comparison, comparisons, import_comparison
from workloads import WORKLOADS

Results = dict[str, Result]
Cells = dict[str, str]


def sections(results: Results, imports: Samples, rate: float | None) -> list[str]:
    """Every section that has something to show."""

    def table_of(row: Callable[[str, Result], Cells]) -> str:
        return table({name: row(name, result) for name, result in results.items()})

    def share_row(name: str, result: Result) -> Cells:
        floor = WORKLOADS[name].flops / rate
        return by_contender(result.step, lambda times: f"{floor / median(times):.1%}")

    bodies = {
        "Milliseconds a step: median (fastest to slowest round)": table_of(step_row),
        "Share of the matrix-product rate": table_of(share_row) if rate else "",
        "First step in seconds, with a cold and a warm cache": table_of(first_step_row),
        "Peak memory of the process in MiB": table_of(memory_row),
        "Targets": table_of(target_row),
        "Import": import_line(imports) if imports else "",
    }
    return [f"### {title}\n\n{body}" for title, body in bodies.items() if body]


def step_row(_: str, result: Result) -> Cells:
    best = min(map(median, result.step.values()), default=None)

    def cell(times: list[float]) -> str:
        middle, low, high = (number(1e3 * pick(times)) for pick in (median, min, max))
        emphasis = "**" if median(times) == best else ""
        return f"{emphasis}{middle}{emphasis} ({low} to {high})"

    return by_contender(result.step, cell)


def first_step_row(_: str, result: Result) -> Cells:
    cells = {}
    for name, cold in result.cold.items():
        contender = CONTENDERS[name]
        cells[contender.title + (" cold" if contender.compiled else "")] = number(median(cold))
        if warm := result.warm.get(name):
            cells[f"{contender.title} warm"] = number(median(warm))
    return cells


def memory_row(_: str, result: Result) -> Cells:
    return by_contender(result.memory, lambda peaks: f"{max(peaks) / 2**20:.0f}")


def target_row(name: str, result: Result) -> Cells:
    found = comparisons(name, result).items()
    return {title: verdict(each) for title, each in found if each.ratio is not None}


def import_line(seconds: Samples) -> str:
    flux, numpy = (number(1e3 * median(seconds[module])) for module in ("flux", "numpy"))
    outcome = verdict(import_comparison(seconds))
    return f"`import flux` ÷ `import numpy` = {flux} ms ÷ {numpy} ms = {outcome}"


def verdict(comparison: Comparison) -> str:
    outcome = "met" if comparison.met else "**missed**"
    return f"{comparison.ratio:.2f} (≤ {comparison.target:g}, {outcome})"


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
