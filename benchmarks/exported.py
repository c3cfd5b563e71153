"""Times an exported ResNet-18 in ONNX Runtime, beside PyTorch's export of the same network.

It needs onnx, onnxruntime, torch and onnxscript.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import machine
import numpy as np
import onnxruntime
from networks import resnet18
from targets import Comparison, check

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # before any installed flux
import flux
from flux.system.cores import thread_count

TARGET = 1.1
RUNS = {1: 10, 16: 1}  # in each turn, by the size of the batch
EXAMPLE_BATCH = 2


def export(folder: Path) -> None:
    import torch
    from contenders import with_flux, with_torch

    spec, shape = resnet18(EXAMPLE_BATCH)
    x = np.zeros(shape, np.float32)
    flux.export_onnx(folder / "flux.onnx", with_flux.build(spec, np.random.default_rng(0)), x)
    with contextlib.redirect_stdout(sys.stderr):
        torch.onnx.export(
            with_torch.build(spec, np.random.default_rng(0)).eval(),
            (torch.from_numpy(channels_first(x)),),
            folder / "torch.onnx",
            input_names=["x"],
            dynamic_shapes=({0: "batch"},),
            external_data=False,
        )


def channels_first(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2))


def opened(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the other runs next
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def compare(folder: Path, batch: int, rounds: int) -> Comparison:
    """Each file is given the images in its own layout, and the two take turns."""
    x = np.random.default_rng(0).standard_normal(resnet18(batch)[1], np.float32)
    feeds = {"flux": {"x": x}, "torch": {"x": channels_first(x)}}
    sessions = {name: opened(folder / f"{name}.onnx") for name in feeds}
    ours, theirs = (sessions[name].run(None, feed)[0] for name, feed in feeds.items())
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())
    times: dict[str, list[float]] = {name: [] for name in feeds}
    for _ in range(rounds):
        for name, feed in feeds.items():
            for _ in range(RUNS[batch]):
                start = time.perf_counter()
                sessions[name].run(None, feed)
                times[name].append(1e3 * (time.perf_counter() - start))
    own, peer = map(statistics.median, times.values())
    print(f"| {batch} | {own:.1f} ms | {peer:.1f} ms | {own / peer:.2f} |")
    return Comparison(own / peer, TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=15, help="turns each (default: 15)")
    parser.add_argument("--folder", type=Path, help="keep the files here, and use any that are")
    parser.add_argument("--check-targets", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        if not all((folder / f"{name}.onnx").exists() for name in ("flux", "torch")):
            export(folder)
        print(f"{machine.hardware()}. {machine.versions(['flux', 'torch', 'onnxruntime'])}.\n")
        print("| Batch | flux's file | PyTorch's file | Ratio |\n|---|---|---|---|")
        found = {f"batch {batch}": compare(folder, batch, args.rounds) for batch in RUNS}
    if args.check_targets and not check(found):
        sys.exit(1)


if __name__ == "__main__":
    main()
