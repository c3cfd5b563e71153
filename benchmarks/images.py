"""Times an epoch from a folder of JPEGs, with augmentation, beside PyTorch with torchvision."""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import machine
import numpy as np
from PIL import Image
from targets import Comparison, check

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # before any installed flux
import flux
from flux.system.cores import thread_count

TIME_TARGET, MEMORY_TARGET = 1.0, 1.05
CLASSES, BATCH, WIDTHS, DEGREES = 8, 64, (3, 16, 32, 64), 15
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Folder(NamedTuple):
    count: int
    stored: tuple[int, int]  # the files' width and height
    size: int  # the side that they are resized to
    crop: int
    padding: int


FOLDERS = {
    "photos": Folder(512, (500, 375), size=72, crop=64, padding=0),
    "thumbnails": Folder(1536, (32, 32), size=32, crop=32, padding=4),
}


def write(root: Path, folder: Folder) -> None:
    """Smooth colours with grain, which compress about as photographs do."""
    rng, (width, height) = np.random.default_rng(0), folder.stored
    grain = rng.normal(0, 12, (height, width, 1)).astype(np.float32)
    for i in range(folder.count):
        colours = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
        pixels = np.asarray(colours.resize(folder.stored)) + np.roll(grain, i)
        (path := root / str(i % CLASSES) / f"{i}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)


class WithFlux:
    def __init__(self, root: Path, folder: Folder) -> None:
        self.data = flux.data.image_folder(root, folder.size)
        layers: list[Any] = []
        for inputs, outputs in pairwise(WIDTHS):
            layers += flux.Conv((3, 3), inputs, outputs, padding=1), flux.relu, flux.MaxPool((2, 2))
        head = flux.GlobalMeanPool(), flux.flatten, flux.Dense(WIDTHS[-1], CLASSES)
        self.network = flux.Chain(*layers, *head)
        self.model = flux.Chain(
            flux.RandomCrop(folder.crop, padding=folder.padding),
            flux.RandomFlip(),
            flux.RandomRotation(DEGREES),
            flux.RandomErasing(),
            flux.Standardise(MEAN, STD),
            self.network,
        )
        self.opt = flux.setup(flux.Adam(), self.model)

    def epoch(self) -> None:
        flux.fit(self.model, self.data, None, flux.logitcrossentropy, self.opt, batch_size=BATCH)


def drafted(size: int, path: str) -> Image.Image:
    """Decodes at a fraction of the size, as flux does. torchvision's own loaders cannot."""
    with Image.open(path) as image:
        image.draft("RGB", (size, size))
        return image.convert("RGB")


class WithTorch:
    """Images stay bytes until they are a batch, and that is laid out with its channels last."""

    def __init__(self, root: Path, folder: Folder, decoder: str, workers: int) -> None:
        import torch
        from torch import nn
        from torchvision import datasets, io
        from torchvision.transforms import InterpolationMode, v2

        layers: list[Any] = []
        for inputs, outputs in pairwise(WIDTHS):
            layers += nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], CLASSES)
        self.network = nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)
        self.opt = torch.optim.Adam(self.network.parameters(), fused=True)
        self.mean, self.std = (255 * torch.tensor(x)[:, None, None] for x in (MEAN, STD))
        self.threads = max(1, thread_count() - workers) if workers < thread_count() else workers

        is_pillow = decoder == "Pillow"
        read = partial(drafted, folder.size) if is_pillow else partial(io.decode_image, mode="RGB")
        resize, as_tensor = v2.Resize((folder.size,) * 2), v2.PILToTensor()
        changes = [
            v2.RandomCrop(folder.crop, folder.padding or None),
            v2.RandomHorizontalFlip(),
            v2.RandomRotation(DEGREES, InterpolationMode.BILINEAR),
            *([as_tensor] if is_pillow else []),
            v2.RandomErasing(inplace=True),
        ]
        plain = v2.Compose([resize, v2.CenterCrop(folder.crop), as_tensor])
        self.plain = datasets.ImageFolder(root, plain, loader=read)
        data = datasets.ImageFolder(root, v2.Compose([resize, *changes]), loader=read)
        self.loader = torch.utils.data.DataLoader(
            data, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )

    def logits(self, images: Any) -> Any:
        import torch

        x = images.to(torch.float32, memory_format=torch.channels_last)
        return self.network(x.sub_(self.mean).div_(self.std))

    def epoch(self) -> None:
        import torch

        torch.set_num_threads(self.threads)
        torch.set_flush_denormal(True)
        for images, labels in self.loader:
            self.opt.zero_grad()
            torch.nn.functional.cross_entropy(self.logits(images), labels).backward()
            self.opt.step()
        torch.set_flush_denormal(False)


def require_agreement(ours: WithFlux, theirs: WithTorch) -> None:
    """With no random changes, they must read the same pixels and make the same logits of them."""
    flux.loadmodel(ours.network, theirs.network.state_dict(), layout="torch")
    for i in range(8):
        image = theirs.plain[i][0][None]
        pixels = np.float32(image.numpy().transpose(0, 2, 3, 1) / 255)
        if np.abs(ours.model[0](ours.data.images[[i]]) - pixels).mean() > 0.01:
            sys.exit("error: flux and PyTorch read different pixels from the same file.")
        if not np.allclose(ours.model(pixels), theirs.logits(image).detach().numpy(), atol=1e-5):
            sys.exit("error: flux and PyTorch give different logits for the same pixels.")


def seconds(epochs: dict[str, Callable[[], None]], rounds: int) -> dict[str, list[float]]:
    """The first round compiles, starts the workers and fills the disk's cache, so is left out."""
    times: dict[str, list[float]] = {name: [] for name in epochs}
    for turn in range(rounds + 1):
        for name in sorted(epochs, reverse=turn % 2 == 0):
            start = time.perf_counter()
            epochs[name]()
            times[name] += [time.perf_counter() - start] if turn else []
    return times


def compare_times(name: str, root: Path, rounds: int) -> Comparison:
    ours = WithFlux(root, folder := FOLDERS[name])
    epochs = {"flux": ours.epoch}
    for decoder in "Pillow", "decode_image":
        for workers in sorted({0, thread_count() // 2, thread_count()}):
            require_agreement(ours, theirs := WithTorch(root, folder, decoder, workers))
            epochs[f"PyTorch, {decoder}, {workers} worker(s)"] = theirs.epoch
    times = seconds(epochs, rounds)
    print(f"\n| An epoch of {folder.count:,} {name} | Median, s | Range |\n|---|--:|--:|")
    for title, each in times.items():
        print(f"| {title} | {statistics.median(each):.3f} | {min(each):.3f} to {max(each):.3f} |")
    first, *others = map(statistics.median, times.values())
    print(
        f"\nflux takes {first / min(others):.2f} of the time of PyTorch's fastest way.", flush=True
    )
    return Comparison(first / min(others), TIME_TARGET)


def peak_mebibytes(root: Path, folder: Folder) -> float:
    WithFlux(root, folder).epoch()
    if (status := Path("/proc/self/status")).exists():  # ru_maxrss would count the parent's too
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def compare_memory(name: str, root: Path) -> Comparison:
    larger, folder = root.with_name(f"more {name}"), FOLDERS[name]
    for file in root.glob("*/*"):
        (larger / file.parent.name).mkdir(parents=True, exist_ok=True)
        for i in range(10):
            os.link(file, larger / file.parent.name / f"{i}-{file.name}")
    peaks = []
    for each in root, root, larger:  # the first may have to compile
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks.append(fresh.submit(peak_mebibytes, each, folder).result())
    _, few, many = peaks
    print(f"\nflux's peak memory is {few:.0f} MiB, and {many:.0f} with ten times as many {name}.")
    return Comparison(many / few, MEMORY_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=FOLDERS, default=FOLDERS)
    parser.add_argument("-r", "--rounds", type=int, default=5, help="epochs each (default: 5)")
    parser.add_argument("--only", choices=["time", "memory"], help="by default, both")
    parser.add_argument("--check-targets", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    peers = [] if args.only == "memory" else ["torch", "torchvision"]
    print(f"{machine.hardware()}. {machine.versions(['numpy', 'pillow', 'flux', *peers])}.")
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.workloads:
            write(root := Path(scratch, name), FOLDERS[name])
            if args.only != "memory":
                found[f"{name}, flux ÷ PyTorch"] = compare_times(name, root, args.rounds)
            if args.only != "time":
                found[f"{name}, memory of ten times the folder"] = compare_memory(name, root)
    if args.check_targets and not check(found):
        sys.exit(1)


if __name__ == "__main__":
    main()
