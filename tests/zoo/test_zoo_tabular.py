from pathlib import Path

import numpy as np
import pytest
from support import optional
from support.zoo import Script

import flux


def houses(count=120):
    """The price follows from the area and the town, and the size from the area."""
    rng, rows = np.random.default_rng(0), ["town,area,price,size"]
    for town, area in zip(rng.integers(3, size=count), rng.uniform(30, 150, count), strict=True):
        price = 1000 + 20 * area + 900 * town
        name, size = ["Aix", "Besançon", "Caen"][town], "large" if area > 90 else "small"
        rows.append(f"{name},{area:.1f},{price:.2f},{size}")
    return "\n".join(rows) + "\n"


CLEAN = houses()
HEADER, FIRST, *REST = CLEAN.splitlines()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def with_first(row):
    return "\n".join([HEADER, row, *REST])


def flags_for(content, target="price"):
    Path("houses.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "--data", "houses.csv", "--target", target


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    optional("pandas")
    return Script("tabular", tmp_path, monkeypatch, capsys)


@pytest.fixture
def untrained(script, monkeypatch):
    """For what depends only on how the file is read."""
    monkeypatch.setattr(flux, "fit", lambda *_, **__: None)
    monkeypatch.setenv("FLUX_CC", "none")
    return script


def test_it_learns_a_number_and_saves_what_new_rows_need(script):
    done = script.run(*flags_for(CLEAN), "--epochs", 60, "--out", "houses.h5")
    prices = np.array([float(row.split(",")[2]) for row in [FIRST, *REST]])
    baseline = np.sqrt(np.mean((prices[done.test] - prices[done.train].mean()) ** 2))
    assert f"always the mean: {baseline:.4g}" in done.printed
    assert done.figure < 0.2 * baseline
    assert sorted([*done.train, *done.validation, *done.test]) == list(range(120))
    encoders = {"numbers": flux.Standardise(mark_missing=True), "words": flux.Lookup(onehot=True)}
    fresh = flux.Chain(flux.Parallel(done.model[0].connection, **encoders), *done.model[1:])
    target = flux.load("houses.h5", {"model": fresh, "target": flux.Standardise()})["target"]
    assert target.mean == pytest.approx(prices[done.train].mean())
    house = {"town": ["Caen"], "area": [100], "size": ["large"]}
    assert fresh(house) * target.std + target.mean == pytest.approx(4800, rel=0.05)


def test_it_learns_a_class(script):
    done = script.run(*flags_for(CLEAN, "size"), "--epochs", 40)
    assert (done.numbers, done.words) == (["area", "price"], ["town"])
    assert sorted(done.lookup.vocabulary["town"]) == ["Aix", "Besançon", "Caen"]
    assert done.baseline < 0.65
    assert done.figure > 0.9


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.replace(",", ";"), id="semicolons"),
        pytest.param(CLEAN.replace(",", "\t"), id="tabs"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.replace("\n", ",\r\n") + ",,,,\r\n", id="empty edges"),
        pytest.param(CLEAN.replace("\n", ",\n", 1), id="the header alone ends in a comma"),
        pytest.param(CLEAN.replace(",", " , ").replace("price", "PRICE"), id="spaces and case"),
        pytest.param(CLEAN.replace("ç", "c\N{COMBINING CEDILLA}", 3), id="loose accents"),
    ],
)
def test_other_spellings_give_the_clean_files_data(untrained, content):
    clean, other = untrained.run(*flags_for(CLEAN)), untrained.run(*flags_for(content))
    np.testing.assert_array_equal(other.x, clean.x)
    np.testing.assert_array_equal(other.y, clean.y)
    assert other.printed == clean.printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "Could not determine delimiter"),
        (EUROPEAN, "is not a plain number. Correct it, or pass --decimal"),
        ('"Sales; by price, 2024"\n\n' + CLEAN, "nothing may stand above the header"),
        (HEADER, "at least 20 values"),
        (CLEAN.replace("price", "cost"), "['town', 'area', 'cost', 'size'] lacks 'price'"),
        (CLEAN.replace("area", "town"), "two columns are called 'town'"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (with_first("Aix,50,5,2010,small"), "Expected 4 fields in line 2, saw 5"),
        ("\n".join([HEADER, "", "Aix,50 m2,2010,small", *REST]), "row 3: '50 m2' in 'area'"),
        (with_first('Aix,"50,5",2010,small'), "row 2: '50,5' in 'area'"),
        (with_first("Aix,inf,2010,small"), "row 2: 'inf' in 'area'"),
        (with_first("Aix,1e300,2010,small"), "row 2: '1e300' in 'area'"),
        (CLEAN + "Total,9000,400000,\n", "row 122: 'Total' in 'town' looks like a summary"),
        (CLEAN + "Total,9000,400000,\nSource: survey,,,\n", "looks like a summary"),
        (with_first("Average,90,3700,"), "row 2: 'Average' in 'town' looks like a summary"),
        (with_first("Aix,2010,small"), "row 2 ends before 'size'"),
        (CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1), "the header's number of fields"),
        ("Report, price\n" + CLEAN, "nothing may stand above the header"),
        ("Target,price,by,town\n" + CLEAN, "nothing may stand above the header"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(untrained, content, message):
    error = untrained.error(*flags_for(content))
    assert error.startswith("houses.csv")
    assert message in error


def test_decimal_commas_give_the_clean_files_data(untrained):
    clean = untrained.run(*flags_for(CLEAN))
    other = untrained.run(*flags_for(EUROPEAN), "--decimal", ",")
    assert other.x.equals(clean.x) and other.answers.equals(clean.answers)


def test_a_mark_that_may_group_thousands_is_not_guessed(untrained):
    flags = flags_for("rooms;price\n" + "".join(f"{i % 5};1.{100 + i}\n" for i in range(30)))
    assert "'1.100' can be read in two ways" in untrained.error(*flags)
    assert untrained.run(*flags, "--decimal", ",").answers.iloc[0] == 1100
    assert untrained.run(*flags, "--decimal", ".").answers.iloc[0] == 1.1


def test_gaps_are_reported_and_marked(untrained):
    done = untrained.run(*flags_for(with_first("NA,,2010,small\nAix,50,?,small")))
    for line in "price: 1 gap(s), written ['?']", "area: 1 gap(s)", "written ['NA']":
        assert line in done.printed
    assert len(done.x) == 120
    assert done.x.iloc[0].isna().to_dict() == {"area": True, "size": False, "town": True}
    assert 0 in done.train
    assert done.model[0]["numbers"](done.x[:1]).tolist() == [[0, 1]]


def test_names_make_no_inputs_and_codes_can_be_categories(untrained):
    rows = "".join(f"house {i},{i},{i % 2},{i % 3}\n" for i in range(30))
    flags = flags_for("name,id,zone,price\n" + rows)
    done = untrained.run(*flags)
    assert (done.task, done.numbers, done.words) == ("classification", ["id", "zone"], [])
    assert "name: ignoring 30 rare" in done.warned
    assert "id: it counts the rows" in done.warned
    done = untrained.run(*flags, "--drop", "id", "--text", "zone", "--task", "regression")
    assert (done.task, done.numbers, done.words) == ("regression", [], ["zone"])
    assert sorted(done.lookup.vocabulary["zone"]) == ["0", "1"]
    assert "no column to learn" in untrained.error(*flags, "--drop", "id", "zone")
    assert "lacks 'zoen'" in untrained.error(*flags, "--drop", "zoen")
    assert "too many" in untrained.error(*flags, "--target", "name")
    assert "needs numbers" in untrained.error(*flags, "--target", "name", "--task", "regression")


def test_classes_that_may_be_slips_are_pointed_out(untrained):
    warned = untrained.run(*flags_for(with_first("Aix,50,2010,Small"), "size")).warned
    assert "nearly alike stay apart: ['Small', 'small']" in warned
    assert "'Small' occurs only in row 2" in warned
    warned = untrained.run(*flags_for(with_first("Aix.,50,2010,small"))).warned
    assert "nearly alike stay apart: ['Aix', 'Aix.']" in warned


def test_a_table_of_text_alone(untrained):
    done = untrained.run(*flags_for(CLEAN, "size"), "--drop", "area", "price")
    assert done.model[0](done.x).sum(axis=1).tolist() == [1] * 120


def cycling(x, y):
    """Flags for a file whose two columns repeat these values."""
    rows = (f"{x[i % len(x)]},{y[i % len(y)]}\n" for i in range(60))
    return flags_for("x,y\n" + "".join(rows), "y")


@pytest.mark.parametrize("classes", [["<=50K", ">50K"], ["1st", "2nd"]])
def test_the_advice_for_classes_that_look_like_figures_works(untrained, classes):
    flags = cycling(range(7), classes)
    assert "--task classification" in untrained.error(*flags)
    assert list(untrained.run(*flags, "--task", "classification").outputs) == classes


@pytest.mark.parametrize("classes", [["APAC", "EU", "NA"], ["+", "-", "0"], ["+", "-"]])
def test_a_class_that_looks_like_a_gap_is_not_guessed(untrained, classes):
    flags = cycling(range(7), classes)
    assert "may be a class or a gap. Pass --gaps" in untrained.error(*flags)
    assert list(untrained.run(*flags, "--gaps").outputs) == classes


def test_the_marks_of_gaps_can_be_chosen(untrained):
    flags = cycling([1.5, 2.5, "None", "None", "None"], ["a", "NA", "?"])
    assert "'None' in 'x' is not a plain number" in untrained.error(*flags, "--gaps", "?")
    done = untrained.run(*flags, "--gaps", "?", "None")
    assert (done.model[0](done.x).shape, list(done.outputs)) == ((40, 2), ["NA", "a"])
    assert "x: 36 gap(s), written ['None']" in done.printed


def test_amounts_with_a_currency_are_not_taken_for_text(untrained):
    flags = cycling(["USD 6.10", "USD 3"], "ab")
    assert "'USD 6.10' in 'x' is not a plain number" in untrained.error(*flags)


def test_two_spellings_of_a_number_are_one_class(untrained):
    flags = cycling(range(7), ["0", "1", "1.0", "0.0", "other"])
    assert list(untrained.run(*flags, "--task", "classification").outputs) == ["0", "1", "other"]


def test_categories_are_not_taken_for_a_header_or_for_totals(untrained):
    assert len(untrained.run(*cycling(["Good", "Average"], ["y", "n", "Total"])).x) == 60
    flags = cycling(["Total", "Partial"], "yn")
    assert "--text" in untrained.error(*flags)
    assert len(untrained.run(*flags, "--text", "x").x) == 60
