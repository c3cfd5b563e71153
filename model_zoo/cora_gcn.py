"""Find the topics of papers from their words and citations, with a graph convolutional network.

The recipe is Kipf and Welling's (ICLR 2017), who report a test accuracy of 0.815 on Cora.
"""

import numpy as np
from common.flags import Parser, in_flags

import flux

parser = Parser(__doc__)
parser.add_count("--epochs", 200)
parser.add_count("--batch-size", 140, "of the 140 labelled papers")
parser.add_count("--runs", 10, "how many seeds to average over, from --seed on")
parser.add_data("Cora", "a folder that holds the ind.cora.* files")
parser.add_out("cora_gcn.h5", "for the last run's model")
args = parser.parse_args()

try:
    x, labels, edges, (train, validation, test) = flux.data.cora(args.data, download=args.download)
except (OSError, ValueError) as error:
    parser.error(in_flags(error))

PAPERS, WORDS = x.shape
rows, columns = np.nonzero(x)
words = flux.sparse(1 / x.sum(axis=1)[rows], (rows, columns), x.shape)  # each row sums to one

rows, columns = np.hstack([edges, np.tile(np.arange(PAPERS), (2, 1))])  # its own neighbour too
degree = np.bincount(rows).astype(np.float32)
links = flux.sparse(1 / np.sqrt(degree[rows] * degree[columns]), (rows, columns), (PAPERS, PAPERS))
words, links = flux.gpu((words, links), args.device)


class GCN(flux.Layer):
    """``links @ relu(links @ words @ first) @ second``, with dropout before each layer."""

    def __init__(self, inputs, hidden, classes):
        self.first = flux.glorot_uniform(inputs, hidden)
        self.second = flux.glorot_uniform(hidden, classes)
        self.dropout = flux.Dropout(0.5)

    def __call__(self, words, links):
        h = flux.relu(links @ (self.dropout(words) @ self.first))
        return links @ (self.dropout(h) @ self.second)


def loss(model, papers, topics):
    """The network sees the whole graph, but the topics of these papers only."""
    penalty = 5e-4 * np.sum(model.first**2) / 2
    return flux.logitcrossentropy(flux.gather(model(words, links), papers), topics) + penalty


print(f"Training on {len(train)} of {PAPERS:,} papers, with {edges.shape[1] // 2:,} citations.")
data = flux.DataLoader((train, labels[train]), min(args.batch_size, len(train)), shuffle=True)
scores = []
for seed in range(args.seed, args.seed + args.runs):
    flux.seed(seed)
    model = flux.gpu(GCN(WORDS, 16, int(labels.max()) + 1), args.device)
    flux.train(loss, model, data, flux.Adam(0.01), epochs=args.epochs)
    is_right = flux.onecold(flux.cpu(model(words, links))) == labels
    scores.append(is_right[test].mean())
    print(f"seed {seed}: validation {is_right[validation].mean():.3f}, test {scores[-1]:.3f}")

flux.save(args.out, model)
print(f"Saved {args.out}.")
print(f"mean test accuracy: {np.mean(scores):.4f}")
