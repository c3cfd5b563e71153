"""Find the topics of papers from their words and citations, with a graph convolutional network.

The recipe is Kipf and Welling's (ICLR 2017), who report a test accuracy of 0.815 on Cora.
"""

import argparse
from pathlib import Path

import numpy as np

import flux

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=140, help="of the 140 labelled papers")
parser.add_argument("--device", help="where to train; by default the best device present")
parser.add_argument("--seed", type=int, default=0, help="that of the first run")
parser.add_argument("--runs", type=int, default=10, help="how many seeds to average over")
parser.add_argument("--data", help="a folder that holds the ind.cora.* files")
parser.add_argument("--download", action="store_true", help="fetch Cora if it is not on disk")
parser.add_argument("--out", type=Path, default="cora_gcn.h5", help="for the last run's model")
args = parser.parse_args()
if min(args.epochs, args.batch_size, args.runs) < 1 or args.seed < 0:
    parser.error("--epochs, --batch-size and --runs must be at least 1, and --seed at least 0.")
if args.out.suffix != ".h5" or args.out.is_dir():
    parser.error("--out must be a file that ends in .h5.")
args.out.parent.mkdir(parents=True, exist_ok=True)

try:
    x, labels, edges, (train, validation, test) = flux.data.cora(args.data, download=args.download)
except (OSError, ValueError) as error:
    parser.error(str(error).replace("download=True", "--download"))

# Both matrices are sparse, and are kept as the rows, columns and values of their entries.
PAPERS, WORDS = x.shape
rows, columns = np.nonzero(x)
words = rows, columns, 1 / x.sum(axis=1)[rows]  # each paper's words sum to one

rows, columns = np.hstack([edges, np.tile(np.arange(PAPERS), (2, 1))])  # its own neighbour too
degree = np.bincount(rows).astype(np.float32)
links = rows, columns, 1 / np.sqrt(degree[rows] * degree[columns])
words, links = flux.gpu((words, links), args.device)


def sparse_product(rows, columns, values, dense):
    return flux.scatter("add", values[:, None] * flux.gather(dense, columns), rows, PAPERS)


class GCN(flux.Layer):
    """``links @ relu(links @ words @ first) @ second``, with dropout before each layer."""

    def __init__(self, inputs, hidden, classes):
        self.first = flux.glorot_uniform(inputs, hidden)
        self.second = flux.glorot_uniform(hidden, classes)
        self.dropout = flux.Dropout(0.5)

    def __call__(self, words, links):
        rows, columns, values = words
        h = sparse_product(rows, columns, self.dropout(values), self.first)
        h = flux.relu(sparse_product(*links, h))
        return sparse_product(*links, self.dropout(h) @ self.second)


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
