"""Reading a CSV file with pandas. What it could misread is an error that names the fix."""

import csv
import sys
import unicodedata
from pathlib import Path

import pandas as pd

GAPS = ["na", "n/a", "#n/a", "nan", "null", "?", "-", "--", "."]
FIGURES = r"\W{0,3}\d|[A-Z]{3} -?\d|\S{1,3} -?\d+[.,]\d"  # 6, $6, USD 6, kr 6,10
TOTALS, AVERAGES = r"(grand |sub[- ]?)?(totals?|sum):?", r"(averages?|avg|mean|median):?"
THOUSANDS = r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
LAYOUT = "Each row needs the header's number of fields, and nothing may stand above the header."


def add_flags(parser):
    add = parser.add_argument
    add("--data", type=Path, required=True, help="your CSV file, whose first row is the header")
    add("--target", type=tidy, required=True, metavar="COLUMN", help="what to predict")
    add("--task", choices=["classification", "regression"], help="by default, guessed")
    add("--drop", type=tidy, nargs="+", default=[], metavar="COLUMN", help="what to leave out")
    add("--text", type=tidy, nargs="+", default=[], metavar="COLUMN", help="codes, not numbers")
    add("--gaps", type=tidy, nargs="*", metavar="TEXT", help="what marks a gap, if not NA, ?, ...")
    add("--separator", help="by default, pandas finds it in the header")
    add("--decimal", choices=[".", ","], help="the mark; the other may then group thousands")
    add("--encoding", default="utf-8-sig", help="if not UTF-8: cp1252, utf-16, ...")


def read_table(args):
    """Return the other columns and the target. Each holds floats or text, with NaN for a gap."""
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the file's characters
    as_written = {"header": None, "dtype": str, "keep_default_na": False, "skipinitialspace": True}
    layout = {"sep": args.separator, "skip_blank_lines": False, "engine": "python"}
    try:
        rows = pd.read_csv(args.data, encoding=args.encoding, **layout, **as_written)
        table = pd.DataFrame({name: typed(cells, args) for name, cells in columns(rows, args)})
    except UnicodeError:
        args.error(f"{args.data} has another encoding. Save it as UTF-8 CSV, or pass --encoding.")
    except (pd.errors.ParserError, csv.Error) as error:
        args.error(f"{args.data}: {error}. {LAYOUT} See --separator.")
    except (OSError, LookupError, ValueError) as error:
        args.error(f"{args.data}: {error}")
    table = table.dropna(subset=args.target)
    answers = table.pop(args.target)
    if len(answers) < 20 or answers.nunique() < 2:
        args.error(f"{args.data}: {args.target!r} needs at least 20 values, and not all alike.")
    return table, answers


def columns(rows, args):
    """Return the name and the text of each column, with rows numbered as in a sheet."""
    rows = rows.map(lambda cell: unicodedata.normalize("NFKC", cell).strip(), na_action="ignore")
    rows = rows.set_axis(rows.index + 1)[rows.fillna("").any(axis=1).array]
    names = [*map(tidy, rows.iloc[0].fillna(""))]
    if unknown := {args.target, *args.drop, *args.text} - {*names}:
        raise ValueError(f"the header {names} lacks {unknown.pop()!r}. {LAYOUT} See --separator.")
    if twins := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are called {twins[0]!r}. Rename one.")
    table = rows.iloc[1:].set_axis(names, axis=1)
    if "" in names and table[[""]].fillna("").any(axis=None):
        warn("left out the columns that have no name.")
    table = table.drop(columns="", errors="ignore")
    for name, cells in table.items():
        labels, once = cells.str.lower(), ~cells.duplicated(keep=False)
        for row in cells.index[cells.isna()]:  # an empty cell is "", so pandas has padded this row
            raise ValueError(f"row {row} ends before {name!r}. {LAYOUT}")
        refuse(cells, (labels == args.target) & once, f"looks like a second header. {LAYOUT}")
        # An Average that recurs is a category, as is a class that recurs.
        totals = labels.str.fullmatch(TOTALS) & (once | (name != args.target))
        is_summary = (totals | (labels.str.fullmatch(AVERAGES) & once)) & (name not in args.text)
        refuse(cells, is_summary, "looks like a summary. Delete the row, or see --text.")
    cells = pd.Series(table.to_numpy().ravel(), dtype=str)
    points = cells[cells.str.fullmatch(r"[-+]?[\d.]*\.\d+")]
    if not args.decimal and points.str.replace(".", ",").str.fullmatch(THOUSANDS).all():
        for cell in points:
            raise ValueError(f"{cell!r} can be read in two ways. Pass --decimal . or --decimal ,")
    return table.drop(columns=[*{*args.drop} - {args.target}]).sort_index(axis=1).items()


def typed(cells, args):
    """Return numbers if most cells are figures, and else text."""
    name, is_target = cells.name, cells.name == args.target
    is_gap = cells.str.lower().isin(["", *(GAPS if args.gaps is None else args.gaps)])
    values = cells[~is_gap]
    is_text = name in args.text or (is_target and args.task == "classification")
    if is_gap.any():
        fate = "whose rows are left out" if is_target else "which the network is told of"
        print(f"{name}: {is_gap.sum()} gap(s), written {sorted({*cells[is_gap]})}, {fate}")
    spellings = values.drop_duplicates()  # which are mostly figures even if most cells say None
    if not is_text and any(x.str.match(FIGURES).mean() > 0.5 for x in (values, spellings)):
        return as_numbers(values, args).reindex(cells.index)
    if is_target and args.gaps is None:
        advice = "Pass --gaps with the marks that do mean a gap, or alone if none does."
        refuse(cells, is_gap & (cells != ""), f"may be a class or a gap. {advice}")
    plain = spellings.str.lower().str.rstrip(".")
    if len(alike := spellings[plain.duplicated(keep=False)]):
        warn(f"{name}: values that are nearly alike stay apart: {sorted(alike)[:6]}")
    return cells.mask(is_gap).str.replace(r"^(-?\d+)[.,]0$", r"\1", regex=True)  # 1.0 is 1


def as_numbers(cells, args):
    """What cannot be read is an error, and not a gap."""
    marks = str.maketrans(",.", ".,") if args.decimal == "," else {}
    plain = cells.str.translate(marks | {ord("\N{MINUS SIGN}"): "-"})
    if args.decimal:
        plain = plain.mask(plain.str.fullmatch(THOUSANDS), plain.str.replace(",", ""))
    numbers = pd.to_numeric(plain, errors="coerce").astype(float)
    other = "--task classification" if cells.name == args.target else "--text or --drop"
    problem = f"is not a plain number. Correct it, or pass --decimal, --gaps, {other}."
    refuse(cells, ~(numbers.abs() < 1e38), problem)  # within float32
    if cells.name != args.target and len(cells) > 1 and (numbers.diff().iloc[1:] == 1).all():
        warn(f"{cells.name}: it counts the rows, so may give the answer away. See --drop.")
    return numbers


def refuse(cells, is_wrong, problem):
    for row, cell in cells[is_wrong].items():
        raise ValueError(f"row {row}: {cell!r} in {cells.name!r} {problem}")


def warn(message):
    print(f"warning: {message}", file=sys.stderr)


def tidy(name):
    return unicodedata.normalize("NFKC", name).strip().lower()
