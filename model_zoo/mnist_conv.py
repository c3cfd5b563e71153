"""Train LeNet-5, a small convolutional network, to read handwritten digits."""

import argparse
from pathlib import Path

import flux
from flux import Chain, Conv, Dense, MaxPool, relu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--device", help="where to train; by default the best device present")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--data", help="a folder that holds MNIST's four files")
parser.add_argument("--download", action="store_true", help="fetch MNIST if it is not on disk")
parser.add_argument("--out", type=Path, default="mnist_conv.h5", help="where to save the model")
parser.add_argument("--distributed", action="store_true", help="share the work, under mpiexec")
args = parser.parse_args()
if min(args.epochs, args.batch_size) < 1 or args.seed < 0:
    parser.error("--epochs and --batch-size must be at least 1, and --seed at least 0.")
if args.out.suffix != ".h5" or args.out.is_dir():
    parser.error("--out must be a file that ends in .h5.")
args.out.parent.mkdir(parents=True, exist_ok=True)
is_first = flux.process_rank() == 0  # mpiexec runs the whole script in each process

try:
    (x, labels), (x_test, labels_test) = flux.data.mnist(args.data, download=args.download)
except (OSError, ValueError) as error:
    if args.data or not isinstance(error, FileNotFoundError):
        parser.error(str(error).replace("download=True", "--download").split(", or use flux")[0])
    if is_first:
        print("Using the MNIST sample that ships with flux. --download fetches the rest.")
    (x, labels), (x_test, labels_test) = flux.data.mnist_sample()

flux.seed(args.seed)
model = Chain(
    Conv((5, 5), 1, 6, relu),
    MaxPool((2, 2)),
    Conv((5, 5), 6, 16, relu),
    MaxPool((2, 2)),
    flux.flatten,
    Dense(256, 120, relu),
    Dense(120, 84, relu),
    Dense(84, 10),
)
model = flux.gpu(model, args.device)


def loss(model, x, labels):
    return flux.logitcrossentropy(model(x), labels)


data = flux.DataLoader((x, labels), batch_size=args.batch_size, shuffle=True)
opt = flux.setup(flux.Adam(), model)

for epoch in range(1, args.epochs + 1):
    history = flux.train(loss, model, data, opt, distributed=args.distributed)
    if is_first:
        flux.save(args.out, model, opt)
        print(f"epoch {epoch}/{args.epochs}: loss {history['loss'][0]:.4f}", flush=True)

if is_first:
    digits = flux.onecold(flux.predict(model, x_test))
    print(f"test accuracy: {(digits == labels_test).mean():.4f}")
