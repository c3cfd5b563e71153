"""Reading a CSV file as people save it. What is in doubt is an error that names the fix."""

import csv
import io
import sys
import unicodedata
from pathlib import Path

import pandas as pd

GAPS = ["na", "n/a", "#n/a", "nan", "null", "?", "-", "--", "."]
FIGURES = r"\W{0,3}\d|[A-Z]{3} -?\d|\S{1,3} -?\d+[.,]\d"  # 6, $6, USD 6, kr 6,10
TOTALS, AVERAGES = r"(grand |sub[- ]?)?(totals?|sum):?", r"(averages?|avg|mean|median):?"


def add_flags(parser):
    add = parser.add_argument
    add("--data", type=Path, required=True, help="your CSV file, with a header")
    add("--target", required=True, metavar="COLUMN", help="what to predict")
    add("--task", choices=["classification", "regression"], help="by default, guessed")
    add("--drop", nargs="+", default=[], metavar="COLUMN", help="what to leave out")
    add("--text", nargs="+", default=[], metavar="COLUMN", help="codes, not numbers")
    add("--gaps", nargs="*", metavar="TEXT", help="what marks a gap, if not NA, ?, ...")
    add("--decimal", choices=[".", ","], help="the decimal mark, if it is in doubt")
    add("--encoding", default="utf-8-sig", help="if not UTF-8: cp1252, utf-16, ...")


def read_table(args):
    """Return the other columns and the target. Each holds floats or text, with NaN for a gap."""
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the file's characters
    target = args.target = tidy(args.target)
    args.drop, args.text = [*map(tidy, args.drop)], [*map(tidy, args.text)]
    try:
        written = read_cells(args.data.read_text(encoding=args.encoding), args)
        table = with_gaps(written, args)
        if (count := table[target].count()) < 20 or table[target].nunique() < 2:
            raise ValueError(
                f"{target!r} needs at least 20 values that are not all alike: has {count}."
            )
        table = with_numbers(table, args)
    except UnicodeError:
        args.error(f"{args.data} has another encoding. Save it as UTF-8 CSV, or pass --encoding.")
    except pd.errors.ParserError as error:
        args.error(f"{args.data}: {error}\nPut quotes around each value that holds the separator.")
    except (OSError, LookupError, ValueError, csv.Error) as error:
        args.error(f"{args.data}: {error}")
    describe(table[target], written, is_target=True)
    table = table.dropna(subset=target)
    answers = table.pop(target)
    for _, cells in table.items():
        describe(cells, written)
    return table, answers


def describe(cells, written, is_target=False):
    """Point out the gaps in a column, and what may be slips."""
    name, values = cells.name, cells.dropna().drop_duplicates()
    if len(marks := written.loc[cells.index[cells.isna()], name].fillna("")):
        fate = "whose rows are left out" if is_target else "which the network is told of"
        print(f"{name}: {len(marks)} gap(s), written {sorted(set(marks))} (see --gaps), {fate}")
    if cells.dtype != float:
        for how, same in ("case", values.str.lower()), ("a last dot", values.str.rstrip(".")):
            if len(alike := values[same.duplicated(keep=False)]):
                warn(f"{name}: values that differ only in {how} stay apart: {sorted(alike)[:6]}")
    elif not is_target and (cells - cells.index).nunique(dropna=False) == 1 < len(values):
        warn(f"{name}: it counts the rows, so may give the answer away. See --drop.")


def warn(message):
    print(f"warning: {message}", file=sys.stderr)


def tidy(name):
    return unicodedata.normalize("NFKC", name).strip().lower()


def find_header(lines, target):
    """Return the first line that names the target among other columns, and what separates them."""
    for number, line in enumerate(lines[:100]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [*map(tidy, cells)]
            if target in names and sum(map(bool, names)) > 1:
                return number, separator, names
    raise ValueError(f"no header has {target!r} beside other columns. It begins {lines[:3]}.")


def check_rows(lines, above, separator, names, target):
    """Refuse a second header, and rows of another length, which pandas would pad."""
    reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True)
    rows = {n: row for n, row in enumerate(reader, above + 2) if "".join(row).strip()}
    again = [n for n, row in rows.items() if target in map(tidy, row)]
    if 0 < len(again) < 4 and again[0] < above + 10:  # a class of that name would be commoner
        raise ValueError(f"rows {above + 1} and {again[0]} both name {target!r}. Delete the title.")
    longest = max(map(len, rows.values()), default=0)
    width = len(names) if any(names[longest:]) else min(longest, len(names))
    for n, row in rows.items():
        problem = f"row {n} has {len(row)} field(s), but the header has {len(names)}."
        if len(row) < width:
            raise ValueError(f"{problem} Give each gap its {separator!r}, or delete the row.")
        if "".join(row[width:]).strip():
            raise ValueError(f"{problem} Put quotes around each value that holds {separator!r}.")
        if len(row) > width:
            raise ValueError(f"{problem} If all rows end in {separator!r}, end the header so too.")


def is_summary(cells, args):
    """Find labels such as Total. An Average that recurs is a category, as is a recurring class."""
    labels, once = cells.str.lower().str, ~cells.duplicated(keep=False)
    totals = labels.fullmatch(TOTALS, na=False) & (once | (cells.name != args.target))
    return (totals | (labels.fullmatch(AVERAGES, na=False) & once)) & (cells.name not in args.text)


def read_cells(text, args):
    """Return the table as text, with NaN for empty cells, and rows numbered as in a sheet."""
    lines = unicodedata.normalize("NFKC", text).split("\n")
    above, separator, names = find_header(lines, args.target)
    check_rows(lines, above, separator, names, args.target)
    if above:
        warn(f"skipped {above} line(s) above the header.")
    if twins := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are called {twins[0]!r}. Rename one.")
    if unknown := {*args.drop, *args.text} - ({*names} - {args.target}):
        raise ValueError(f"{unknown.pop()!r} must be one of {names}, and not the target.")
    as_written = {"header": None, "dtype": str, "na_filter": False, "skip_blank_lines": False}
    file = io.StringIO("\n" * above + "\n".join(lines[above:]))
    table = pd.read_csv(file, sep=separator, skiprows=above, skipinitialspace=True, **as_written)
    table = table.apply(lambda cells: cells.str.strip())
    table = table.set_axis(names, axis=1).set_axis(table.index + above + 1).iloc[1:]
    for _, cells in table.items():
        for row, cell in cells[is_summary(cells, args)].items():
            advice = "Delete it, or name the column with --text if that is a category."
            raise ValueError(f"row {row} holds totals or averages: it says {cell!r}. {advice}")
    table = table.mask(table == "")
    if "" in names and table[[""]].notna().any(axis=None):
        warn("left out the columns that have no name.")
    table = table.drop(columns=["", *args.drop], errors="ignore").dropna(how="all")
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


def is_figures(cells):
    """Whether most cells are, or most of the distinct values, as when the rest all say None."""
    cells = cells.dropna()
    return any(each.str.match(FIGURES).mean() > 0.5 for each in (cells, cells.drop_duplicates()))


def with_gaps(written, args):
    """Put NaN for the marks of gaps. Among classes, NA or - may as well be one of them."""
    target, marks = args.target, GAPS if args.gaps is None else [*map(tidy, args.gaps)]
    table = written.mask(written.apply(lambda cells: cells.str.lower().isin(marks)))
    if args.gaps is None and (args.task == "classification" or not is_figures(table[target])):
        advice = "Pass --gaps with the marks that do mean a gap, or alone if none does."
        refuse(written[[target]], table[[target]].isna(), f"may be a class or a gap. {advice}")
    return table


def with_numbers(table, args):
    """Convert the columns that are mostly figures. What cannot be read is an error, not a gap."""
    target = args.target
    labels = [*args.text, target] if args.task == "classification" else args.text
    cells = table[[name for name in table if name not in labels and is_figures(table[name])]]
    readings = [cells.apply(parse, decimal=mark) for mark in args.decimal or ".,"]
    best, *others = sorted(readings, key=lambda numbers: -numbers.count().sum())
    problem = "is not a plain number. Correct it, or list it with --gaps if it marks a gap, or"
    if target in cells:
        refuse(cells[[target]], best[[target]].isna(), f"{problem} pass --task classification.")
    refuse(cells, best.isna(), f"{problem} name the column with --drop, or --text for categories.")
    for other in others:
        if other.count().equals(best.count()):
            refuse(cells, other != best, "can be read in two ways. Pass --decimal . or --decimal ,")
    if target in labels:  # 1 and 1.0 are one class
        numbers = max((parse(table[target], m) for m in args.decimal or ".,"), key=pd.Series.count)
        best[target] = table[target].groupby(numbers).transform("first").fillna(table[target])
    return table.assign(**best)
