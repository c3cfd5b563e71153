"""``Standardise`` and ``Lookup``, and how the columns of a table reach them."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional

import flux
from flux import Chain, Dense, Lookup, Standardise

EAGER = {"compile": False}


@pytest.fixture
def pd():
    return optional("pandas")


@pytest.fixture
def houses(pd):
    rng = np.random.default_rng(0)
    town = rng.choice(np.array(["Aix", "Besançon", None]), 60, p=[0.5, 0.3, 0.2])
    columns = {"area": rng.uniform(30, 150, 60), "town": town, "garden": rng.random(60) < 0.5}
    return pd.DataFrame(columns | {"zone": rng.choice([13, 25, 75], 60)})


def prices(houses):
    price = houses.area / 50 + (houses.town == "Aix") - houses.town.isna() + houses.garden
    return np.float32(price + (houses.zone == 25))[:, None]


def joined(*parts):
    return np.concatenate(parts, axis=-1)


def encoder(data=None):
    layers = Standardise(columns=["area", "garden"]), Lookup(columns=["town", "zone"], onehot=True)
    return flux.Parallel(joined, *(each if data is None else each.adapt(data) for each in layers))


def test_any_kind_of_data_set_gives_the_statistics_of_the_whole(monkeypatch):
    monkeypatch.setattr("flux.layers.preprocessing.adapting._BATCH_ENTRIES", 200)
    x = np.random.default_rng(0).normal([1e9, -2, 0], [1, 30, 1e-4], (50, 4, 4, 3))
    pairs, labels = flux.mapobs(tuple, (x, np.arange(50))), np.arange(50)
    for data in x, list(x), (x, labels), pairs, flux.DataLoader(pairs, 7, shuffle=True):
        layer = Standardise().adapt(data)
        assert_allclose(layer.mean, x.mean((0, 1, 2)), rtol=1e-12)
        assert_allclose(layer.std, x.std((0, 1, 2)), rtol=1e-6)
    assert_allclose(layer(x), (x - x.mean((0, 1, 2))) / x.std((0, 1, 2)), atol=1e-4)
    assert not flux.params(layer)


def test_gaps_count_as_the_mean_and_constants_as_zero():
    x = np.array([[1, 0.1, np.nan, 5], [np.nan, 0.1, np.nan, 5], [3, 0.1, np.nan, 5]])
    assert_array_equal(Standardise().adapt(x)(x), [[-1, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
    assert_array_equal(Standardise(mark_missing=True).adapt(x)(x)[:, 4:], [[0, 1], [1, 1], [0, 1]])
    assert_allclose(Standardise().adapt(x)([[4, 1.1, 2, 5]]), [[2, 1, 2, 0]])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([1_700_000_000, 1_700_000_003]), np.float32),
        (np.uint8([3, 200]), np.float32),
        (np.uint32([3, 200]), np.float32),
        (np.array([False, True]), np.float32),
        (np.float16([-6e4, 6e4]), np.float16),
    ],
)
def test_no_dtype_wraps_or_is_rounded_on_the_way(values, dtype):
    layer = flux.f16(Standardise().adapt(values))
    assert_array_equal(layer(values), np.array([-1, 1], dtype), strict=True)


def test_given_statistics_differentiate():
    layer, x = Standardise([1, 2], 4), np.float32([[5, 0], [np.nan, 2]])
    assert_array_equal(layer(x), [[1, -0.5], [0, 0]])
    assert_array_equal(flux.gradient(lambda x: layer(x).sum(), x)[0], [[0.25, 0.25], [0, 0.25]])


def test_words_are_numbered_commonest_first_and_unknown_ones_are_zero():
    words = np.array([["b", "c", "a"], ["c", "d", "a"], ["c", "e", "é"]])
    layer = Lookup().adapt(words)
    assert (layer.vocabulary, layer.size) == (["c", "a", "b", "d", "e", "é"], 7)
    assert Lookup().adapt(words[::-1].tolist()).vocabulary == layer.vocabulary
    assert_array_equal(layer([["a", "z"], ["é", None]]), [[2, 0], [6, 0]])
    assert_array_equal(layer(np.char.encode(words, "utf-8")), layer(words))
    assert Lookup(min_count=2).adapt(words).vocabulary == ["c", "a"]
    assert Lookup(max_values=1).adapt(words).vocabulary == ["c"]
    assert_array_equal(Lookup(["x", "y"], onehot=True)(["y", "z"]), [[0, 0, 1], [1, 0, 0]])


def test_sentences_of_unequal_length_can_be_adapted_to():
    sentences = flux.mapobs(str.split, ["a b", "b", "", "c b a"])
    for data in sentences, list(sentences):
        assert Lookup().adapt(data).vocabulary == ["b", "a", "c"]


def test_every_spelling_of_a_gap_is_one_value(pd):
    layer = Lookup().adapt([np.nan, "a", np.nan, None, pd.NA, "a", "nan"])
    assert layer.vocabulary == [None, "a", "nan"]
    for dtype in object, "string", "category":
        assert layer(pd.Series(["a", None, "b"], dtype=dtype)).tolist() == [2, 1, 0]
    assert layer(np.array([np.nan])).tolist() == [1]


def test_numbers_are_looked_up_as_a_dict_would(staged):
    known = [*np.random.default_rng(0).permutation(40)[:11].tolist(), None, -7, 2**40]
    layer, numbers = Lookup(known), {value: i for i, value in enumerate(known, 1)}
    whole = np.array([*range(-9, 45), 2**40, 2**40 + 1])
    odd = np.array([*whole, known[0] + 0.5, np.inf, 1e30, np.nan])
    found = staged(lambda layer, *xs: [*map(flux.vmap(layer), xs)])(layer, whole, odd)
    assert found[0].tolist() == [numbers.get(value, 0) for value in whole]
    assert found[1].tolist() == [*found[0], 0, 0, 0, numbers[None]]


def test_columns_share_one_embedding_without_sharing_a_row(houses):
    layer = Lookup(columns=["town", "garden"]).adapt(houses)
    assert layer.vocabulary["town"] == ["Aix", "Besançon", None]
    rows = {"garden": [layer.vocabulary["garden"][1], 5], "town": ["Caen", "Besançon"]}
    assert (layer(rows).tolist(), layer.size) == ([[0, 6], [2, 4]], 7)
    assert Lookup(columns="town").adapt(houses)(houses).shape == (60,)


def test_a_table_with_text_trains_and_predicts(houses, compiled):
    model, y = Chain(encoder(houses), Dense(10, 1)), prices(houses)
    flux.fit(model, houses, y, flux.mse, flux.Adam(0.1), epochs=60, compile=compiled)
    assert_allclose(flux.predict(model, houses, compile=compiled), y, atol=0.05)
    for form in houses[["zone", "town", "garden", "area"]], dict(houses):
        assert_allclose(model(form), y, atol=0.05)
        assert_allclose(flux.predict(model, form, 7, **EAGER), y, atol=0.05)
    assert_allclose(model(houses.to_numpy()), y, atol=0.05)
    row = {"area": [None], "garden": [True], "town": [None], "zone": [13]}
    assert_allclose(model(row), model(row | {"area": [houses.area.mean()]}), atol=1e-6)
    assert flux.outputsize(model, houses) == (60, 1)
    townless = houses.assign(town=np.nan)[:2]  # all numbers, so its batches have no names
    assert_allclose(flux.predict(model, townless, compile=compiled), prices(townless), atol=0.05)


def test_a_frame_of_numbers_comes_in_the_order_that_was_adapted_to(houses):
    numbers, model = houses[["area", "zone"]], Chain(Standardise(), Dense(2, 1))
    model[0].adapt(numbers)
    turned = numbers[["zone", "area"]]
    assert_allclose(flux.predict(model, turned, **EAGER), model(numbers), atol=1e-6)
    with pytest.raises(ValueError, match=r"adapted to the columns \['area', 'zone'\], but"):
        flux.fit(model, houses[["garden", "area"]], np.zeros((60, 1)), flux.mse)
    assert flux.fit(model, turned, np.zeros((60, 1)), flux.mse, **EAGER)["loss"][0] < 5
    wanted = model(numbers)
    model[0].adapt(turned)
    assert_allclose(flux.predict(model, turned, **EAGER), wanted, atol=1e-6)
    pair = flux.Parallel(np.add, Standardise().adapt(numbers), Standardise().adapt(turned))
    with pytest.raises(ValueError, match="Adapt both to the same frame"):
        flux.predict(pair, numbers)


@pytest.mark.parametrize("way", ["model.h5", "model.safetensors", "state", "model"])
def test_what_was_learned_loads_into_a_fresh_model(houses, tmp_path, way):
    model, fresh = Chain(encoder(houses), Dense(10, 1)), Chain(encoder(), Dense(None, 1))
    other = flux.f32(fresh)
    if "." in way:
        flux.save(tmp_path / way, model)
        flux.load(tmp_path / way, fresh)
    else:
        flux.loadmodel(fresh, flux.state(model) if way == "state" else model)
    assert_array_equal(fresh(houses), model(houses))
    with pytest.raises(ValueError, match=r"learned nothing yet. Call its \.adapt"):
        other(houses)


def test_a_model_that_cannot_be_built_yet_takes_its_sizes_from_the_file(tmp_path):
    def network(outputs=2):
        wrapped = flux.Bidirectional(flux.GRU(None, 3)), flux.WeightNorm(Dense(None, 5))
        head = flux.BatchNorm(None), Dense(None, outputs)
        return Chain(Standardise(), flux.Conv((3,), None, 4), *wrapped, *head)

    x, model, wrong = flux.randn32(2, 6, 7), network(), network(3)
    model[0].adapt(x)
    flux.save(tmp_path / "model.h5", flux.build(model, x))
    fresh = flux.load(tmp_path / "model.h5", flux.f64(network()))
    assert_allclose(fresh(x), np.float64(model(x)), atol=1e-6, strict=True)
    with pytest.raises(flux.ShapeError, match=r"Dense\(None, 3\) .*flux.build"):
        flux.load(tmp_path / "model.h5", wrong)
    assert repr(wrong) == repr(network(3))


def test_what_was_learned_follows_into_copies(houses):
    model = encoder(houses)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), flux.cpu(model)
    for twin in *copies, flux.fmap(lambda x: x / 2, model), flux.f64(model):
        assert_array_equal(twin(houses), model(houses))
    assert repr(model[1]) == "Lookup(columns=('town', 'zone'), onehot=True)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Standardise().adapt(houses)", "the column 'town' holds '"),
        ("Standardise().adapt(houses[['area']] * np.inf)", "column 'area' holds others"),
        ("Standardise().adapt(houses[:0])", "no observations"),
        ("Standardise(columns=['size']).adapt(houses)", "no columns called 'size'"),
        ("Standardise(columns=['area']).adapt(np.ones((2, 2)))", "adapt it to a frame or a dict"),
        ("Standardise(['area'])", "columns="),
        ("Standardise(0, 0)", "a positive std"),
        ("Standardise([0, 0], 1)(np.ones((4, 1)))", r"shape \(..., 2\) but got \(4, 1\)"),
        ("encoder(houses)(np.ones((1, 2)))", r"the columns \['area', 'town', 'garden', 'zone'\]"),
        ("Lookup().adapt(houses)", "the column 'area' holds .* columns="),
        ("Lookup().adapt(np.float32([2**25]))", "exact whole numbers"),
        ("Lookup(['1', '2'])([1, 2])", "values such as '1' for its input, but got 1"),
        ("Lookup([1, 2])(['1'])", "values such as 1 for its input, but got '1'"),
        ("Lookup(['a', 'a'])", "lists 'a' more than once"),
    ],
)
def test_a_wrong_call_is_explained(houses, call, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        eval(call)


def test_one_row_of_a_frame_is_read_by_name(pd):
    frame = pd.DataFrame({"age": [20.0, 40.0], "pay": [300.0, 100.0]})
    scale = Standardise().adapt(frame)
    assert scale(frame[["pay", "age"]].iloc[0]).tolist() == [-1, 1]
    with pytest.raises(KeyError, match="no columns called 'pay'"):
        scale(pd.Series({"age": 20, "rent": 300}))


def test_a_column_that_holds_no_numbers_is_named(pd):
    days = pd.date_range("2020", periods=2)
    for cells in days, days - days[0], ["a", "b"]:
        for table in pd.DataFrame, dict:
            with pytest.raises(TypeError, match="the column 'when' holds"):
                Standardise().adapt(table({"age": [1, 2], "when": pd.Series(cells)}))


def test_rows_that_may_be_pairs_are_not_cut_to_their_first_entry():
    for layer, rows in (Standardise(), [(1, 2), (3, 4)]), (Lookup(), [("a", "cat"), ("a", "dog")]):
        with pytest.raises(TypeError, match="Pass the inputs alone"):
            layer.adapt(rows)


def test_summary_takes_a_dict_with_a_column_of_text(houses, capsys):
    model = Chain(Lookup(columns="town", onehot=True).adapt(houses))
    for towns in houses["town"].values, ["Aix"] * 60:
        flux.summary(model, {"town": towns})
        assert "(60, 4)" in capsys.readouterr().out
    with pytest.raises(TypeError, match=r"a dict of \['area'\]. Pick from it"):
        flux.summary(Dense(1, 1), {"area": (2, 1)})
