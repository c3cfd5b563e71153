"""Teach an LSTM to predict the next character of a text, then let it write more."""

import argparse
import sys
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import flux
from flux import LSTM, Dense, Embedding

STEPS, TEMPERATURE = 200, 0.8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=8, help=f"each is {STEPS} random batches")
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--device", help="where to train; by default the best device present")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--data", type=Path, help="any UTF-8 file, or Tiny Shakespeare's folder")
parser.add_argument("--download", action="store_true", help="fetch Shakespeare if it is absent")
parser.add_argument("--out", type=Path, default="char_rnn.h5", help="saved after each epoch")
parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
parser.add_argument("--context", type=int, default=64, help="characters in each example")
parser.add_argument("--width", type=int, default=256, help="units of the LSTM")
parser.add_argument("--prompt", help="how the sample begins; by default, as the text does")
parser.add_argument("--length", type=int, default=500, help="characters to sample")
args = parser.parse_args()
if min(args.epochs, args.batch_size, args.context, args.width) < 1:
    parser.error("--epochs, --batch-size, --context and --width must be at least 1.")
if args.seed < 0:
    parser.error("--seed must be at least 0.")
if args.out.suffix != ".h5" or args.out.is_dir():
    parser.error("--out must be a file that ends in .h5.")
args.out.parent.mkdir(parents=True, exist_ok=True)

try:
    if args.data and not args.data.is_dir():
        text = args.data.read_text(encoding="utf-8-sig")
    else:
        text = flux.data.shakespeare(args.data, download=args.download)
except UnicodeDecodeError as error:
    line = error.object.count(b"\n", 0, error.start) + 1
    parser.error(f"{args.data} is not UTF-8, at line {line}. Save it again in that encoding.")
except (OSError, ValueError) as error:
    if args.data or args.download or isinstance(error, ValueError):
        parser.error(str(error).replace("download=True", "--download"))
    print("Using Python's own help text. --download fetches Shakespeare; --data reads your file.")
    text = "\n".join(topics.values())
if len(text) < 4 or len(set(text)) < 2:
    parser.error(f"{args.data} has too little to learn: it needs four characters, not all alike.")

alphabet = sorted(set(text))
token_of = {character: token for token, character in enumerate(alphabet)}
prompt = args.prompt or text[0]
if unknown := sorted(set(prompt) - set(alphabet)):
    parser.error(f"The text has no {unknown}, so --prompt cannot use them.")

tokens = np.fromiter(map(token_of.get, text), np.int32, len(text))
kept = np.clip(len(text) // 10, 2, 40_000)  # the end of the text is held out
context = min(args.context, kept - 1)
windows = sliding_window_view(tokens[:-kept], context + 1)
held_out = sliding_window_view(tokens[-kept:], context + 1)[::context]


def batches(epoch):
    """They follow from the seed and the epoch alone, so a resumed run draws the same ones."""
    rng = np.random.default_rng([args.seed, epoch])
    drawn = rng.choice(len(windows), (STEPS, args.batch_size))
    return [(windows[rows, :-1], windows[rows, 1:]) for rows in drawn]


class CharRNN(flux.Layer):
    def __init__(self, alphabet, width):
        self.alphabet = flux.Buffer(np.int32([ord(character) for character in alphabet]))
        self.embedding = Embedding(len(alphabet), 64)
        self.lstm = LSTM(64, width, return_state=True)
        self.head = Dense(width, len(alphabet))

    def __call__(self, tokens):
        return self.read(tokens, None)[0]

    def read(self, tokens, state):
        """Return the logits of the character after each token, and the state to go on from."""
        outputs, state = self.lstm(self.embedding(tokens), state)
        return self.head(outputs), state


def loss(model, x, y):
    return flux.logitcrossentropy(model(x), y)


def held_out_loss(model):
    return flux.evaluate(model, held_out[:, :-1], held_out[:, 1:], flux.logitcrossentropy)["loss"]


def sample(model, tokens, length):
    """Feed one token at a time and carry the state, so that one plan serves every step."""
    read, state, rng = flux.compile(CharRNN.read), None, np.random.default_rng(args.seed)
    for i in range(len(tokens) + length - 1):
        logits, state = read(model, np.int32([[tokens[i]]]), state)
        if i == len(tokens) - 1:  # past the prompt
            tokens = [*tokens, draw(flux.cpu(logits)[0, 0], rng)]
    return tokens


def draw(logits, rng):
    return np.argmax(logits / TEMPERATURE + rng.gumbel(size=len(logits)))  # from the softmax


flux.seed(args.seed)
model = CharRNN(alphabet, args.width)
# What decides the batches is saved with the model, as checksums, for --resume to compare.
run = {"text": text, "--seed": args.seed, "--batch-size": args.batch_size, "--context": context}
checksums = np.int32([zlib.crc32(str(value).encode()) >> 1 for value in run.values()])
model.checksums = flux.Buffer(checksums.copy())
model = flux.gpu(model, args.device)
rate = flux.OneCycle(args.epochs * STEPS, 0.01, percent_start=0.1)
opt = flux.setup(flux.OptimiserChain(flux.ClipGlobalNorm(1), flux.Adam(rate, (0.9, 0.99))), model)

if args.resume:
    try:
        flux.load(args.out, model, opt)
        for name, same in zip(run, flux.cpu(model.checksums.value) == checksums, strict=True):
            if not same:
                raise ValueError(f"{args.out} was trained with another {name}.")
    except (OSError, ValueError) as error:
        parser.error(f"{error}\n--resume needs the checkpoint, text and flags of the first run.")
    print(f"Resuming after epoch {opt.step // STEPS}.")
elif args.out.exists():
    print(f"{args.out} will be replaced. --resume would go on from it.")

if opt.step >= args.epochs * STEPS:
    print(f"Nothing is left to train of --epochs {args.epochs}, so this only samples.")
else:
    print(f"Training on {len(text) - kept:,} characters, of {len(alphabet)} kinds.", flush=True)
for epoch in range(opt.step // STEPS + 1, args.epochs + 1):
    (mean,) = flux.train(loss, model, batches(epoch), opt)["loss"]
    flux.save(args.out, model, opt)
    print(f"epoch {epoch}: loss {mean:.4f}, held out {held_out_loss(model):.4f}", flush=True)

written = sample(model, [token_of[character] for character in prompt], args.length)
sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the characters
print("\n" + "".join(alphabet[token] for token in written) + "\n")
print(f"held-out loss: {held_out_loss(model):.4f}")
