"""Teach a small GPT to predict the next character of a text, then let it write more."""

import numpy as np
from common.language import STEPS, Corpus, draw, language_parser, report, train

import flux
from flux import Chain, Dense, Embedding, LayerNorm, MultiHeadAttention

parser = language_parser(__doc__, epochs=10, batch_size=16, out="gpt.h5")
parser.add_count("--width", 128, "features of each position")
args = parser.parse_args()
if args.width % 4:
    parser.error("--width must be a multiple of 4, the number of heads.")
corpus = Corpus(args)


def small(*shape):
    return 0.02 * flux.randn32(*shape)


class Block(flux.Layer):
    def __init__(self, width):
        self.norm = LayerNorm(width)
        self.attention = MultiHeadAttention(width, nheads=4, init=small)
        self.mlp = Chain(
            LayerNorm(width),
            Dense(width, 4 * width, flux.gelu, init=small),
            Dense(4 * width, width, init=small),
        )

    def __call__(self, x):
        x = x + self.attention(self.norm(x), causal=True)
        return x + self.mlp(x)


class GPT(flux.Layer):
    def __init__(self, alphabet, context, width, depth=3):
        self.alphabet = flux.Buffer(np.int32([ord(character) for character in alphabet]))
        self.embedding = Embedding(len(alphabet), width, init=small)
        self.positions = small(context, width)
        self.blocks = Chain(*(Block(width) for _ in range(depth)))
        self.head = Chain(LayerNorm(width), Dense(width, len(alphabet), init=small))

    def __call__(self, tokens):
        """Return the logits of the character after each token."""
        x = self.embedding(tokens) + self.positions[: tokens.shape[-1]]
        return self.head(self.blocks(x))


def sample(model, tokens, length):
    """Pad to the full context, so that one plan serves every step. No token sees the padding."""
    context, rng = corpus.context, np.random.default_rng(args.seed)
    for _ in range(length):
        recent = tokens[-context:]
        logits = flux.predict(model, np.int32([recent + [0] * (context - len(recent))]))
        tokens = [*tokens, draw(logits[0, len(recent) - 1], rng)]
    return tokens


flux.seed(args.seed)
model = GPT(corpus.alphabet, corpus.context, args.width)
rate = flux.OneCycle(args.epochs * STEPS, 0.003, percent_start=0.1)
model = train(model, corpus, rate, args)

written = sample(model, corpus.prompt, args.length)
report(model, corpus, written)
