"""Learn to predict one column of a CSV file from the others, be it a class or a number.

Needs the zoo extra: pip install ".[zoo]"
"""

import numpy as np
import pandas as pd
from common.flags import Parser
from common.tables import add_flags, read_table, warn

import flux
from flux import Chain, Dense, Dropout, Lookup, Parallel, Standardise, relu

MOST_VALUES = 100  # of a text column, and classes of the target

parser = Parser(__doc__)
parser.add_count("--epochs", 200, "at most: it stops when it stalls")
parser.add_count("--batch-size", 32)
add_flags(parser)
parser.add_out("tabular.h5")
args = parser.parse_args()

x, answers = read_table(args)
count, rows = len(x), np.arange(len(x))
is_label = answers.dtype != float or (answers.nunique() <= 10 and (answers % 1 == 0).all())
task = args.task or ("classification" if is_label else "regression")

flux.seed(args.seed)
if task == "classification":
    y, outputs = pd.factorize(answers, sort=True)
    if len(outputs) > min(MOST_VALUES, count / 2):
        args.error(
            f"{args.target!r} has {len(outputs)} classes in {count} rows, too many to learn."
        )
    if len(rare := answers.drop_duplicates(keep=False)):
        warn(f"{args.target}: the class {rare.iloc[0]!r} occurs only in row {rare.index[0]}")
    train, validation, test = flux.splitobs(rows, (0.64, 0.16), shuffle=True, stratified=y)
    target, loss = Lookup(outputs), flux.logitcrossentropy
elif answers.dtype == float:
    train, validation, test = flux.splitobs(rows, (0.64, 0.16), shuffle=True)
    target, loss = Standardise().adapt(answers.iloc[train]), flux.mse
    y, outputs = np.float32(target(answers))[:, None], [args.target]
else:
    args.error(f"Regression needs numbers, but {args.target!r} holds {answers.iloc[0]!r}.")

# The first layers learn from the training rows alone, and then take a table as it is.
known, encoders = x.iloc[train], {}
numbers = [name for name in x if x[name].dtype == float and known[name].nunique(dropna=False) > 1]
words = [name for name in x if x[name].dtype != float and known[name].duplicated().any()]
if numbers:
    encoders["numbers"] = Standardise(columns=numbers, mark_missing=True).adapt(known)
if words:
    lookup = Lookup(columns=words, onehot=True, min_count=2, max_values=MOST_VALUES)
    encoders["words"] = lookup.adapt(known)
if not encoders:
    args.error(f"{args.data} has no column to learn {args.target!r} from.")
for name, cells in x.select_dtypes(exclude=float).items():
    if len(rare := cells[~cells.isin(lookup.vocabulary[name] if name in words else [])].dropna()):
        warn(f"{name}: ignoring {len(rare)} rare value(s), such as {rare.iloc[0]!r}")

model = Chain(
    Parallel(lambda *parts: np.concatenate(parts, axis=-1, dtype=np.float32), **encoders),
    Dense(None, 64, relu),
    Dropout(0.1),
    Dense(64, 64, relu),
    Dense(64, len(outputs)),
)
model = flux.gpu(flux.build(model, known[:1]), args.device)

print(f"Training for {task} on {len(train):,} rows, with {len(model[1].weight)} inputs.")
stop = flux.EarlyStopping(patience=15, min_dist=1e-4)
options = {"epochs": args.epochs, "batch_size": args.batch_size, "callbacks": stop}
flux.fit(model, known, y[train], loss, validation=(x.iloc[validation], y[validation]), **options)

flux.save(args.out, {"model": model, "target": target})  # which says what the outputs stand for
print(f"Saved {args.out}, from epoch {stop.best_epoch}. Testing on {len(test):,} rows.")

predicted = flux.predict(model, x.iloc[test])
if task == "classification":
    baseline = np.mean(y[test] == np.bincount(y[train]).argmax())
    print(f"accuracy of always the commonest class: {baseline:.4f}")
    print(f"test accuracy: {flux.accuracy(predicted, y[test]):.4f}")
else:
    print(f"RMS error of always the mean: {target.std * np.sqrt(np.mean(y[test] ** 2)):.4g}")
    print(f"test RMS error: {target.std * np.sqrt(flux.mse(predicted, y[test])):.4g}")
