"""Train on a folder of images, keep the best epoch, draw its mistakes, and export it as ONNX.

Needs the zoo extra: pip install ".[zoo]"
"""

import tempfile
from pathlib import Path

import numpy as np
from common.flags import Parser
from matplotlib import pyplot
from PIL import Image

import flux
from flux import BatchNorm, Chain, Conv, Dense, MaxPool, relu

parser = Parser(__doc__)
parser.add_argument("--data", type=Path, help="such as pets/cat/1.jpg, ...; by default, digits")
parser.add_argument("--flip", action="store_true", help="if a mirror image is of the same class")
parser.add_count("--size", 32, "the side to resize images to")
parser.add_count("--epochs", 6)
parser.add_count("--batch-size", 32)
parser.add_out("image_classifier.h5", "the checkpoint; the other files go beside it")
parser.least["--size"] = 8
args = parser.parse_args()


def write_digits(folder):
    print("Using the MNIST sample that ships with flux, as PNG files. --data names your own.")
    (images, labels), _ = flux.data.mnist_sample()
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(np.uint8(255 * image[..., 0])).save(folder / str(label) / f"{i}.png")
    return folder


def block(channels):
    conv = Conv((3, 3), None, channels, padding="same", bias=False)
    return Chain(conv, BatchNorm(channels, relu), MaxPool((2, 2)))


def main(folder):
    images = flux.data.image_folder(folder, args.size)
    if len(images.classes) < 2 or len(images) < 10:
        args.error(f"{folder} needs two or more subfolders, and ten or more images in them.")
    flux.seed(args.seed)
    train, validation, test = flux.splitobs(images, (0.7, 0.15), shuffle=True)
    print(f"Training on {len(train):,} images of {', '.join(images.classes)}.")

    model = Chain(
        flux.RandomFlip(p=0.5 if args.flip else 0),
        flux.RandomCrop(args.size, padding=args.size // 16),
        flux.RandomRotation(10),
        flux.Standardise().adapt(train),
        *map(block, (16, 32, 64)),
        flux.flatten,
        flux.Dropout(0.3),
        Dense(None, len(images.classes)),
    )
    model = flux.gpu(model, args.device)

    best = flux.Checkpoint(str(args.out).replace("{", "{{").replace("}", "}}"), "val_loss")
    options = {"epochs": args.epochs, "batch_size": args.batch_size, "callbacks": best}
    history = flux.fit(model, train, None, flux.logitcrossentropy, validation=validation, **options)
    flux.load(args.out, model)
    print(f"Saved {args.out}, from epoch {1 + np.argmin(history['val_loss'])}.")

    matrix = flux.confusion_matrix(flux.predict(model, test), test.labels, test.classes)
    matrix.plot().savefig(picture := args.out.with_suffix(".png"))
    pyplot.close()
    print(f"Drew the confusion matrix of {len(test):,} other images in {picture}.")

    # The file takes pixels from 0 to 1, as the scaling is part of the model.
    flux.export_onnx(onnx := args.out.with_suffix(".onnx"), model, test.images[:1])
    (names := args.out.with_suffix(".classes")).write_text("\n".join(images.classes), "utf-8")
    print(f"Exported {onnx}. The lines of {names} name its outputs.")
    print(f"test accuracy: {np.trace(matrix) / len(test):.4f}")


with tempfile.TemporaryDirectory() as scratch:
    try:
        main(args.data or write_digits(Path(scratch)))
    except (OSError, ValueError) as error:  # such as a damaged image, which it names
        args.error(str(error))
