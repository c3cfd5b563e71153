"""Times flux's training step beside PyTorch's and JAX's, and prints the results as Markdown."""

import argparse
import sys

import machine
import report
from contenders import CONTENDERS
from measure import measure, measure_imports
from processes import BenchmarkError
from workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for kind, table in ("workloads", WORKLOADS), ("contenders", CONTENDERS):
        parser.add_argument(
            f"-{kind[0]}",
            f"--{kind}",
            nargs="+",
            choices=table,
            default=list(table),
            metavar="NAME",
            help=f"any of {', '.join(table)} (default: all)",
        )
    parser.add_argument("-r", "--rounds", type=int, default=7, help="turns each (default: 7)")
    parser.add_argument(
        "-q", "--quick", action="store_true", help="skip first steps, imports and the product rate"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    contenders, notes = [], []
    for name in dict.fromkeys(args.contenders):
        if missing := CONTENDERS[name].missing_packages():
            notes.append(f"{CONTENDERS[name].title} is left out: it needs {' and '.join(missing)}.")
        else:
            contenders.append(name)
    packages = [package for name in contenders for package in CONTENDERS[name].packages]
    print(f"{machine.hardware()}. {machine.versions(['numpy', *packages])}.", *notes, sep="\n")

    rate = None
    if not args.quick:
        rate, library = machine.product_rate()
        print(f"The best float32 matrix product ran at {rate / 1e9:.0f} GFLOP/s ({library}).")
    print(f"Rounds: {args.rounds}.", flush=True)

    results = {}
    for workload in args.workloads:
        entrants = [name for name in contenders if name not in WORKLOADS[workload].without]
        print(f"measuring {workload}: {', '.join(entrants)}", file=sys.stderr)
        results[workload] = measure(workload, entrants, args.rounds, startup=not args.quick)
    imports = measure_imports("flux", "numpy") if "flux" in packages and not args.quick else {}

    for section in report.sections(results, imports, rate):
        print(f"\n{section}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
