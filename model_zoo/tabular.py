"""Learn to predict one column of a CSV file from the others, be it a class or a number.

Needs the zoo extra: pip install ".[zoo]"
"""

import argparse
import csv
import io
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

import flux
from flux import Chain, Dense, Dropout, relu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200, help="at most: it stops when it stalls")
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--device", help="where to train; by default the best device present")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--data", type=Path, required=True, help="your CSV file, with a header")
parser.add_argument("--target", required=True, metavar="COLUMN", help="what to predict")
parser.add_argument("--task", choices=["classification", "regression"], help="by default, guessed")
parser.add_argument("--drop", nargs="+", default=[], metavar="COLUMN", help="what to leave out")
parser.add_argument("--text", nargs="+", default=[], metavar="COLUMN", help="codes, not numbers")
parser.add_argument("--decimal", choices=[".", ","], help="the decimal mark, if it is in doubt")
parser.add_argument("--encoding", default="utf-8-sig", help="if not UTF-8: cp1252, utf-16, ...")
parser.add_argument("--out", default="tabular.h5", help="where to save the model")
args = parser.parse_args()
if min(args.epochs, args.batch_size) < 1:
    parser.error("--epochs and --batch-size must be at least 1.")

sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the file's characters

GAPS = ["", "na", "n/a", "#n/a", "nan", "null", "?", "-", "--", "."]
MOST_VALUES = 100  # of a text column, and classes of the target


def warn(message):
    print(f"warning: {message}", file=sys.stderr)


def tidy(name):
    return unicodedata.normalize("NFKC", name).strip().lower()


target, dropped, codes = tidy(args.target), [*map(tidy, args.drop)], [*map(tidy, args.text)]


def find_header(lines):
    """Return the first line that names the target among other columns, and what separates them."""
    for number, line in enumerate(lines[:100]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [*map(tidy, cells)]
            if target in names and sum(map(bool, names)) > 1:
                return number, separator, names
    raise ValueError(f"no header has {target!r} beside other columns. It begins {lines[:3]}.")


def read_cells(text):
    """Return the table as text, with NaN for gaps, and rows numbered as in a spreadsheet."""
    lines = unicodedata.normalize("NFKC", text).split("\n")
    above, separator, names = find_header(lines)
    if above:
        warn(f"skipped {above} line(s) above the header.")
    if twins := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are called {twins[0]!r}. Rename one.")
    if unknown := {*dropped, *codes} - ({*names} - {target}):
        raise ValueError(f"{unknown.pop()!r} must be one of {names}, and not the target.")
    as_written = {"header": None, "dtype": str, "na_filter": False, "skip_blank_lines": False}
    file = io.StringIO("\n" * above + "\n".join(lines[above:]))
    table = pd.read_csv(file, sep=separator, skiprows=above, skipinitialspace=True, **as_written)
    table = table.apply(lambda cells: cells.str.strip())
    table = table.mask(table.apply(lambda cells: cells.str.lower().isin(GAPS)))
    table = table.set_axis(names, axis=1).set_axis(table.index + above + 1).iloc[1:]
    if "" in names and table[[""]].notna().any(axis=None):
        warn("left out the columns that have no name.")
    table = table.drop(columns=["", *dropped], errors="ignore").dropna(how="all")
    if len(table) and table.iloc[-1].str.fullmatch(r"(?i)(grand )?(totals?|sum):?", na=False).any():
        raise ValueError(f"row {table.index[-1]} holds totals, not an example. Delete it.")
    return table.sort_index(axis=1)


def parse(cells, decimal):
    """Return numbers with this decimal mark, or NaN. The other mark may group thousands."""
    group = "[.' ]" if decimal == "," else "[,' ]"
    grouped = rf"[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+([{decimal}]\d*)?"
    cells = cells.str.replace("\N{MINUS SIGN}", "-")
    plain = cells.mask(cells.str.contains(group, na=False))
    plain = plain.mask(cells.str.fullmatch(grouped, na=False), cells.replace(group, "", regex=True))
    numbers = pd.to_numeric(plain.replace(",", ".", regex=True), errors="coerce").astype(float)
    return numbers.where(numbers.abs() < 1e38)  # within float32


def refuse(cells, is_wrong, problem):
    for (row, name), cell in cells[is_wrong].stack().dropna().head(1).items():
        raise ValueError(f"row {row}: {cell!r} in {name!r} {problem}")


def with_numbers(table):
    """Convert the columns that are mostly figures. What cannot be read is an error, not a gap."""
    figures = table.apply(lambda cells: cells.str.match(r"\W{0,3}\d", na=False)).sum()
    labels = [*codes, target] if args.task == "classification" else codes
    cells = table.loc[:, figures > table.count() / 2].drop(columns=labels, errors="ignore")
    readings = [cells.apply(parse, decimal=mark) for mark in args.decimal or ".,"]
    best, *others = sorted(readings, key=lambda numbers: -numbers.count().sum())
    advice = "Correct it, or name the column with --drop, or with --text if it holds categories."
    refuse(cells, best.isna(), f"is not a plain number. {advice}")
    for other in others:
        if other.count().equals(best.count()):
            refuse(cells, other != best, "can be read in two ways. Pass --decimal . or --decimal ,")
    return table.assign(**best)


def encode(cells):
    """Turn a column into the network's inputs, by what the training rows alone tell of it."""
    known, inputs = cells.iloc[train], {}
    if cells.dtype != float:
        counts = known.value_counts().sort_index()
        common = counts[counts > 1].nlargest(MOST_VALUES).index.sort_values()
        inputs = {f"{cells.name} = {value}": cells == value for value in common}
        if len(rare := cells[~cells.isin(common)].dropna()):
            warn(f"{cells.name}: ignoring {len(rare)} rare value(s), such as {rare.iloc[0]!r}")
    elif known.nunique() > 1:
        if (np.diff(cells) == np.diff(cells.index)).all():
            warn(f"{cells.name}: it counts the rows, so may give the answer away. See --drop.")
        scaling[cells.name] = np.array([known.mean(), known.std()])
        inputs[cells.name] = ((cells - known.mean()) / known.std()).fillna(0)
    if gaps := cells.isna().sum():
        print(f"{cells.name}: {gaps} gap(s), which the network is told of")
        inputs[f"{cells.name} is missing"] = cells.isna()
    return pd.DataFrame(inputs, index=cells.index, dtype=np.float32)


try:
    table = read_cells(args.data.read_text(encoding=args.encoding))
    if (count := table[target].count()) < 20 or table[target].nunique() < 2:
        raise ValueError(
            f"{target!r} needs at least 20 values that are not all alike: has {count}."
        )
    table = with_numbers(table)
except UnicodeError:
    parser.error(f"{args.data} has another encoding. Save it as UTF-8 CSV, or pass --encoding.")
except pd.errors.ParserError as error:
    parser.error(f"{args.data}: {error}\nPut quotes around each value that holds the separator.")
except (OSError, LookupError, ValueError, csv.Error) as error:
    parser.error(f"{args.data}: {error}")

for name in table.select_dtypes(exclude=float):
    values = table[name].dropna().drop_duplicates()
    if len(alike := values[values.str.lower().duplicated(keep=False)]):
        warn(f"{name}: values that differ only in case stay apart: {sorted(alike)[:6]}")
if count < len(table):
    print(f"{target}: {len(table) - count} gap(s), whose rows are left out")
table = table.dropna(subset=target)
answers = table.pop(target)
is_label = answers.dtype != float or (answers.nunique() <= 10 and (answers % 1 == 0).all())
task = args.task or ("classification" if is_label else "regression")

flux.seed(args.seed)
if task == "classification":
    y, outputs = pd.factorize(answers, sort=True)
    if len(outputs) > min(MOST_VALUES, count / 2):
        parser.error(f"{target!r} has {len(outputs)} classes in {count} rows, too many to learn.")
    if len(rare := answers.drop_duplicates(keep=False)):
        warn(f"{target}: the class {rare.iloc[0]!r} occurs only in row {rare.index[0]}")
    train, validation, test = flux.splitobs(np.arange(count), (0.64, 0.16), True, stratified=y)
    scaling, loss = {}, flux.logitcrossentropy
elif answers.dtype == float:
    train, validation, test = flux.splitobs(np.arange(count), (0.64, 0.16), shuffle=True)
    mean, spread = answers.iloc[train].mean(), answers.iloc[train].std() or 1
    y, outputs = np.float32((answers - mean) / spread)[:, None], [target]
    scaling, loss = {target: np.array([mean, spread])}, flux.mse
else:
    parser.error(f"Regression needs numbers, but {target!r} holds {answers.iloc[0]!r}.")

inputs = pd.concat([table[[]], *(encode(table[name]) for name in table)], axis=1)
if inputs.empty:
    parser.error(f"{args.data} has no column to learn {target!r} from.")
x = inputs.to_numpy(np.float32)
model = Chain(
    Dense(x.shape[1], 64, relu), Dropout(0.1), Dense(64, 64, relu), Dense(64, len(outputs))
)
model = flux.gpu(model, args.device)

print(f"Training for {task} on {len(train):,} rows, with {x.shape[1]} inputs.")
stop = flux.EarlyStopping(patience=15, min_dist=1e-4)
options = {"epochs": args.epochs, "batch_size": args.batch_size, "callbacks": stop}
flux.fit(model, x[train], y[train], loss, validation=(x[validation], y[validation]), **options)

# Beside the weights goes what new rows need: each input's and output's place, mean and spread.
places = {"inputs": inputs.columns, "outputs": outputs}
places = {side: {str(n): np.array(i) for i, n in enumerate(each)} for side, each in places.items()}
flux.save(args.out, {"model": model, "scaling": scaling, **places})
print(f"Saved {args.out}, from epoch {stop.best_epoch}. Testing on {len(test):,} rows.")

predicted = flux.predict(model, x[test])
if task == "classification":
    baseline = np.mean(y[test] == np.bincount(y[train]).argmax())
    print(f"accuracy of always the commonest class: {baseline:.4f}")
    print(f"test accuracy: {flux.accuracy(predicted, y[test]):.4f}")
else:
    print(f"RMS error of always the mean: {spread * np.sqrt(np.mean(y[test] ** 2)):.4g}")
    print(f"test RMS error: {spread * np.sqrt(flux.mse(predicted, y[test])):.4g}")
