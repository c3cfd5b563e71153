"""Draw handwritten digits with a deep convolutional GAN (Radford, Metz and Chintala 2016).

Needs the zoo extra: pip install ".[zoo]"
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

import flux
from flux import BatchNorm, Chain, Conv, ConvTranspose, Dense, relu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, help="by default, enough to see 180,000 images")
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--device", help="where to train; by default the best device present")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--data", help="a folder that holds MNIST's four files")
parser.add_argument("--download", action="store_true", help="fetch MNIST if it is not on disk")
parser.add_argument("--out", type=Path, default="mnist_dcgan.png", help="the picture's file")
args = parser.parse_args()
if (args.epochs is not None and args.epochs < 1) or args.batch_size < 1 or args.seed < 0:
    parser.error("--epochs and --batch-size must be at least 1, and --seed at least 0.")
if args.out.suffix != ".png" or args.out.is_dir() or args.out.with_suffix(".h5").is_dir():
    parser.error("--out must be a file that ends in .png. The checkpoint goes beside it, as .h5.")
args.out.parent.mkdir(parents=True, exist_ok=True)

try:
    (x, labels), (x_test, _) = flux.data.mnist(args.data, download=args.download)
except (OSError, ValueError) as error:
    if args.data or not isinstance(error, FileNotFoundError):
        parser.error(str(error).replace("download=True", "--download").split(", or use flux")[0])
    print("Using the MNIST sample that ships with flux. --download fetches the rest.")
    (x, labels), (x_test, _) = flux.data.mnist_sample()

LATENT = 64


def leaky(x):
    return flux.leakyrelu(x, 0.2)


def init(*shape):
    return 0.02 * flux.randn32(*shape)


flux.seed(args.seed)
doubling = halving = {"stride": 2, "padding": 1, "init": init, "bias": False}
generator = Chain(
    Dense(LATENT, 4 * 4 * 128, init=init, bias=False),
    lambda x: x.reshape(-1, 4, 4, 128),
    BatchNorm(128, relu),
    ConvTranspose((3, 3), 128, 64, **doubling),  # to 7 x 7
    BatchNorm(64, relu),
    ConvTranspose((4, 4), 64, 32, **doubling),  # to 14 x 14
    BatchNorm(32, relu),
    ConvTranspose((4, 4), 32, 1, np.tanh, stride=2, padding=1, init=init),
)
discriminator = Chain(
    Conv((4, 4), 1, 32, leaky, stride=2, padding=1, init=init),
    Conv((4, 4), 32, 64, **halving),
    BatchNorm(64, leaky),
    Conv((3, 3), 64, 128, **halving),
    BatchNorm(128, leaky),
    flux.flatten,
    Dense(4 * 4 * 128, 1, init=init),
)
generator, discriminator = flux.gpu((generator, discriminator), args.device)


def discriminator_loss(discriminator, generator, real):
    fake = generator(flux.randn32(len(real), LATENT))
    on_real = flux.logitbinarycrossentropy(discriminator(real), 0.9)  # 1 would let it grow too sure
    return on_real + flux.logitbinarycrossentropy(discriminator(fake), 0)


def generator_loss(generator, discriminator):
    fake = generator(flux.randn32(args.batch_size, LATENT))
    return flux.logitbinarycrossentropy(discriminator(fake), 1)


data = flux.DataLoader(2 * x - 1, args.batch_size, shuffle=True, drop_last=True)
epochs = args.epochs or round(180_000 / len(x))
rule = flux.Adam(flux.OneCycle(epochs * len(data), 1e-3, percent_start=0.05), betas=(0.5, 0.99))
g_opt, d_opt = flux.setup(rule, generator), flux.setup(rule, discriminator)

for epoch in range(1, epochs + 1):
    losses = []
    for real in tqdm(data, unit="step", leave=False, disable=None):
        # BatchNorm uses the batch's statistics only in the network that is being updated. So the
        # other needs trainmode, or each would learn against an opponent that it never meets.
        with flux.trainmode(generator):
            d = flux.train_step(discriminator_loss, discriminator, (generator, real), d_opt)
        with flux.trainmode(discriminator):
            g = flux.train_step(generator_loss, generator, (discriminator,), g_opt)
        losses.append((d.item(), g.item()))
    flux.save(args.out.with_suffix(".h5"), {"generator": generator, "discriminator": discriminator})
    d, g = np.mean(losses, axis=0)
    print(f"epoch {epoch}/{epochs}: discriminator loss {d:.3f}, generator loss {g:.3f}", flush=True)

samples = (flux.predict(generator, flux.randn32(max(len(x_test), 200), LATENT)) + 1) / 2
picture = np.block([list(row) for row in samples[:200].reshape(10, -1, 28, 28)])
Image.fromarray(np.uint8(255 * picture)).save(args.out)
print(f"Saved {args.out} and {args.out.with_suffix('.h5')}.")

# The losses say little about the samples, so have a classifier read them.
judge = flux.gpu(Chain(flux.flatten, Dense(784, 128, relu), Dense(128, 10)), args.device)
flux.fit(judge, x, labels, flux.logitcrossentropy, epochs=3, batch_size=100)


def score(images):
    """The Inception score's formula: 1 if all images read alike, 10 for ten clear, even classes."""
    p = flux.softmax(flux.predict(judge, images))
    return np.exp(flux.kldivergence(np.broadcast_to(p.mean(axis=0), p.shape), p))


shares = np.bincount(flux.onecold(flux.predict(judge, samples)), minlength=10) / len(samples)
print("A small classifier reads the samples as", *(f"{i}: {s:.0%}" for i, s in enumerate(shares)))
print(f"On its scale of 1 to 10 for clear and varied digits, real ones get {score(x_test):.2f}.")
print(f"classifier score: {score(samples):.2f}")
