"""Times flux beside PyTorch and JAX, and prints the results as Markdown."""

import argparse
import signal
import sys
from pathlib import Path
from statistics import median

import machine
import report
from chart import chart
from contenders import CONTENDERS
from measure import Measured, Method, Result, measure_first_token, measure_imports
from processes import BenchmarkError
from runs import Race
from suites import FIRST_TOKEN_TARGET, MAIN, PRETRAINED, RESEARCH, SCALING, SUITES, Suite, larger
from targets import Comparison, all_comparisons, check, headlines, import_comparison

MAIN_TURN_SECONDS, OTHER_TURN_SECONDS, GPU_TURN_SECONDS = 0.4, 0.2, 0.1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = [name for suite in SUITES.values() for name in suite.workloads]
    for kind, names, default in (
        ("suites", [*SUITES, "all"], "main"),
        ("workloads", workloads, "those of the suites"),
        ("contenders", list(CONTENDERS), "all"),
    ):
        words = f"any of {', '.join(names)} (default: {default})"
        parser.add_argument(
            f"-{kind[0]}", f"--{kind}", nargs="+", choices=names, metavar="NAME", help=words
        )
    parser.add_argument("-d", "--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("-r", "--rounds", type=int, default=7, help="turns each (default: 7)")
    parser.add_argument(
        "-q",
        "--quick",
        action="store_true",
        help="skip cold starts, imports and the product rate, and shorten runs",
    )
    parser.add_argument(
        "--warm-torch-compile", action="store_true", help="skip torch.compile's slow cold start"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the main ratios as SVG")
    parser.add_argument(
        "--check-targets", action="store_true", help="list the targets, and fail if one is missed"
    )
    args = parser.parse_args()

    suites = args.suites or ([] if args.workloads else ["main"])
    # The pretrained suite downloads its models, so it must be asked for by name.
    offline = [name for name in SUITES if SUITES[name] is not PRETRAINED] if "all" in suites else []
    chosen = [SUITES[name] for name in (*offline, *suites) if name != "all"]
    args.workloads = {*(args.workloads or ()), *(name for s in chosen for name in s.workloads)}
    if args.device != "cpu":
        args.workloads -= {*RESEARCH.workloads, *PRETRAINED.workloads}
        if not args.workloads:
            parser.error("the research and pretrained suites run only on the CPU")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.chart and not (args.chart.parent.is_dir() and args.workloads & set(MAIN.workloads)):
        parser.error("--chart needs a folder that exists, and workloads of the main suite")
    return args


def entrants(suite: Suite, workload: str, contenders: list[str], device: str) -> list[str]:
    details = suite.workloads[workload]
    names = [name for name in suite.contenders if name in contenders]
    if device == "cpu" or len(details.input_shape) != 4:
        names = [name for name in names if CONTENDERS[name].channels_last]
    return [name for name in names if name not in details.without]


def measure(suite: Suite, contenders: list[str], args: argparse.Namespace) -> Measured:
    names = [name for name in suite.workloads if name in args.workloads]
    field = {
        name: each for name in names if (each := entrants(suite, name, contenders, args.device))
    }
    turn = MAIN_TURN_SECONDS if suite in (MAIN, PRETRAINED) else OTHER_TURN_SECONDS
    method = Method(args.device, args.rounds, turn if args.device == "cpu" else GPU_TURN_SECONDS)
    warm = ["torch-compile"] if args.warm_torch_compile else []

    def one(name: str) -> Result:
        if suite is RESEARCH and suite.workloads[name].runs:
            return Race(name, args.rounds, args.quick).measure(field[name], warm)
        if suite is SCALING:
            result = method.growth(name)
        elif suite is MAIN and not args.quick:
            result = method.steps_and_starts(name, field[name], warm)
        else:
            [(_, result)] = method.steps({name: field[name]})
        has_both = {suite.subject, "flux-eager"} <= set(field[name])
        if has_both and not args.quick and not result.failures:
            method.first_epochs(larger(name) if suite is SCALING else name, suite.subject, result)
        return result

    if args.device != "cpu" and args.quick and suite is not SCALING:
        yield from method.steps(field)  # a GPU's machine has the cores to compile all at once
    else:
        yield from ((name, one(name)) for name in field)


def main() -> None:
    args = parse_arguments()
    contenders, notes = [], []
    for name in dict.fromkeys(args.contenders or CONTENDERS):
        if missing := CONTENDERS[name].missing_packages():
            notes.append(f"{CONTENDERS[name].title} is left out: it needs {' and '.join(missing)}.")
        else:
            contenders.append(name)
    packages = ["numpy", *(package for name in contenders for package in CONTENDERS[name].packages)]
    print(f"{machine.hardware(args.device)}. {machine.versions(packages)}.", *notes, sep="\n")

    thorough = args.device == "cpu" and not args.quick and args.workloads & set(MAIN.workloads)
    rate = None
    if thorough:
        rate, library = machine.product_rate()
        print(f"The best float32 matrix product ran at {rate / 1e9:.0f} GFLOP/s ({library}).")
    print(f"Rounds: {args.rounds}.", flush=True)

    failures, found = [], {}
    for suite in SUITES.values():
        results = {}
        for name, result in measure(suite, contenders, args):
            results[name] = result
            failures += result.failures
            print(report.progress(suite, name, result, args.device), file=sys.stderr, flush=True)
        found |= all_comparisons(suite, results, args.device)
        for section in report.sections(suite, results, args.device, rate):
            print(f"\n{section}", flush=True)
        if args.chart and suite is MAIN and (ratios := headlines(suite, results, args.device)):
            rival = "the fastest peer" if args.device == "cpu" else "PyTorch"
            title = f"A training step: flux's time ÷ {rival}'s"
            args.chart.write_text(chart(title, ratios), encoding="utf-8")
    if thorough and "flux" in packages:
        seconds = measure_imports("flux", "numpy")
        found["import flux ÷ import numpy"] = import_comparison(seconds)
        print(f"\n## Import\n\n{report.import_line(seconds)}")
    if "token" in args.workloads and "flux" in packages and not args.quick:
        first = median(measure_first_token())
        found["Seconds to the first token"] = Comparison(first, FIRST_TOKEN_TARGET)
        print(f"\nThe first token came {first:.2f} s after starting Python.")
    if args.check_targets and not check(found):
        failures.append("the check of targets failed")
    if failures:
        raise BenchmarkError("\nerror: ".join(failures))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that workers end too
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
