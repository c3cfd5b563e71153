"""Show the devices and the compiler that flux finds here, or check a device against the CPU."""

import argparse
import sys

from flux.diagnostics.comparison import check
from flux.diagnostics.survey import survey
from flux.errors import DeviceError


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m flux", description=__doc__)
    checking = parser.add_subparsers(dest="command").add_parser(
        "check", help="compare a device's results with NumPy's, and exit with 1 if they differ"
    )
    checking.add_argument(
        "--device", help="cuda, cuda:1, opencl, mlx or cpu; by default the one that gpu() picks"
    )
    args = parser.parse_args(argv)
    if args.command is None:
        print(*survey(), sep="\n")
        return 0
    try:
        return 0 if check(args.device) else 1
    except (DeviceError, ValueError) as error:
        checking.exit(2, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
