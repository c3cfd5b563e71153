"""Train a small multi-layer perceptron to read handwritten digits."""

import argparse

import flux
from flux import Chain, Dense, relu, softmax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--device", help="where to train; by default the best device present")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--data", help="a folder that holds MNIST's four files")
parser.add_argument("--download", action="store_true", help="fetch MNIST if it is not on disk")
parser.add_argument("--distributed", action="store_true", help="share the work, under mpiexec")
args = parser.parse_args()
if min(args.epochs, args.batch_size) < 1 or args.seed < 0:
    parser.error("--epochs and --batch-size must be at least 1, and --seed at least 0.")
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
model = Chain(flux.flatten, Dense(784, 32, relu), Dense(32, 10), softmax)
model = flux.gpu(model, args.device)


def loss(model, x, y):
    return flux.crossentropy(model(x), y)


y = flux.onehotbatch(labels, range(10))
data = flux.DataLoader((x, y), batch_size=args.batch_size, shuffle=True)
opt = flux.setup(flux.Adam(), model)

if is_first:
    print(f"Training {model} on {len(x):,} images.")
flux.train(loss, model, data, opt, epochs=args.epochs, distributed=args.distributed)

if is_first:
    digits = flux.onecold(flux.predict(model, x_test))
    print(f"test accuracy: {(digits == labels_test).mean():.4f}")
