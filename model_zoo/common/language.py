"""All of a model of characters but the network: its text, its training loop and its last words."""

import sys
import zlib
from pydoc_data.topics import topics

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import flux
from common.flags import Parser, in_flags

STEPS, TEMPERATURE = 200, 0.8


def language_parser(description, epochs, batch_size, out):
    parser = Parser(description)
    parser.add_count("--epochs", epochs, f"each is {STEPS} random batches")
    parser.add_count("--batch-size", batch_size)
    parser.add_data("Shakespeare", "any UTF-8 file, or Tiny Shakespeare's folder")
    parser.add_out(out, "saved after each epoch")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_count("--context", 64, "characters in each example")
    parser.add_argument("--prompt", help="how the sample begins; by default, as the text does")
    parser.add_argument("--length", type=int, default=500, help="characters to sample")
    return parser


def read_text(args):
    try:
        if args.data and not args.data.is_dir():
            return args.data.read_text(encoding="utf-8-sig")
        return flux.data.shakespeare(args.data, download=args.download)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        args.error(f"{args.data} is not UTF-8, at line {line}. Save it again in that encoding.")
    except (OSError, ValueError) as error:
        if args.data or args.download or isinstance(error, ValueError):
            args.error(in_flags(error))
    print("Using Python's own help text. --download fetches Shakespeare; --data reads your file.")
    return "\n".join(topics.values())


class Corpus:
    """The text as tokens, cut into windows to train on and windows that are held out."""

    def __init__(self, args):
        self.seed, self.batch_size = args.seed, args.batch_size
        self.text = text = read_text(args)
        self.alphabet = sorted(set(text))
        if len(text) < 4 or len(self.alphabet) < 2:
            need = "it needs four characters, not all alike"
            args.error(f"{args.data} has too little to learn: {need}.")

        token_of = {character: token for token, character in enumerate(self.alphabet)}
        prompt = args.prompt or text[0]
        if unknown := sorted(set(prompt) - set(self.alphabet)):
            args.error(f"The text has no {unknown}, so --prompt cannot use them.")
        self.prompt = [token_of[character] for character in prompt]

        tokens = np.fromiter(map(token_of.get, text), np.int32, len(text))
        self.kept = kept = np.clip(len(text) // 10, 2, 40_000)  # the end of the text is held out
        self.context = context = min(args.context, kept - 1)
        self.windows = sliding_window_view(tokens[:-kept], context + 1)
        held_out = sliding_window_view(tokens[-kept:], context + 1)[::context]
        self.held_out = held_out[:, :-1], held_out[:, 1:]

    def batches(self, epoch):
        """They follow from the seed and the epoch alone, so a resumed run draws the same ones."""
        rng = np.random.default_rng([self.seed, epoch])
        drawn = rng.choice(len(self.windows), (STEPS, self.batch_size))
        return [(self.windows[rows, :-1], self.windows[rows, 1:]) for rows in drawn]

    def checksums(self):
        """Of all that decides the batches, by name."""
        run = {
            "text": self.text,
            "--seed": self.seed,
            "--batch-size": self.batch_size,
            "--context": self.context,
        }
        return {name: zlib.crc32(str(value).encode()) >> 1 for name, value in run.items()}

    def held_out_loss(self, model):
        return flux.evaluate(model, *self.held_out, flux.logitcrossentropy)["loss"]


def loss(model, x, y):
    return flux.logitcrossentropy(model(x), y)


def train(model, corpus, rate, args):
    """Return the model, trained on its device. It is saved after each epoch, and can resume."""
    model.checksums = flux.Buffer(np.int32([*corpus.checksums().values()]))  # for --resume
    model = flux.gpu(model, args.device)
    rule = flux.OptimiserChain(flux.ClipGlobalNorm(1), flux.Adam(rate, (0.9, 0.99)))
    opt = flux.setup(rule, model)
    if args.resume:
        resume(model, opt, corpus, args)
    elif args.out.exists():
        print(f"{args.out} will be replaced. --resume would go on from it.")

    if opt.step >= args.epochs * STEPS:
        print(f"Nothing is left to train of --epochs {args.epochs}, so this only samples.")
    else:
        characters, kinds = len(corpus.text) - corpus.kept, len(corpus.alphabet)
        print(f"Training on {characters:,} characters, of {kinds} kinds.", flush=True)
    for epoch in range(opt.step // STEPS + 1, args.epochs + 1):
        (mean,) = flux.train(loss, model, corpus.batches(epoch), opt)["loss"]
        held_out = corpus.held_out_loss(model)
        flux.save(args.out, model, opt)
        print(f"epoch {epoch}: loss {mean:.4f}, held out {held_out:.4f}", flush=True)
    return model


def resume(model, opt, corpus, args):
    try:
        flux.load(args.out, model, opt)
        saved = flux.cpu(model.checksums.value)
        for (name, now), then in zip(corpus.checksums().items(), saved, strict=True):
            if now != then:
                raise ValueError(f"{args.out} was trained with another {name}.")
    except (OSError, ValueError) as error:
        args.error(f"{error}\n--resume needs the checkpoint, text and flags of the first run.")
    print(f"Resuming after epoch {opt.step // STEPS}.")


def draw(logits, rng):
    return np.argmax(logits / TEMPERATURE + rng.gumbel(size=len(logits)))  # from the softmax


def report(model, corpus, written):
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the characters
    print("\n" + "".join(corpus.alphabet[token] for token in written) + "\n")
    print(f"held-out loss: {corpus.held_out_loss(model):.4f}")
