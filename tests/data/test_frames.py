"""What a frame's columns become, whatever their dtypes."""

import copy
import pickle
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional

import flux


@pytest.fixture
def pd():
    return optional("pandas")


@pytest.mark.parametrize(
    ("values", "dtype", "wanted"),
    [
        ([True, False, True], bool, [1, 0, 1]),
        ([True, None, False], "boolean", [1, np.nan, 0]),
        ([True, None, False], object, [1, np.nan, 0]),
        ([2**40 + 1, None, 3], "Int64", [2**40 + 1, np.nan, 3]),
        ([0.5, None, 3], "Float32", [0.5, np.nan, 3]),
        ([Decimal("0.5"), None, 3], object, [0.5, np.nan, 3]),
        ([7, 9, 7], "category", [7, 9, 7]),
    ],
)
def test_booleans_and_numbers_with_gaps_are_numbers_in_every_batch(pd, values, dtype, wanted):
    frame = pd.DataFrame({"a": np.float32([1, 2, 3]), "b": pd.Series(values, dtype=dtype)})
    batches = list(flux.DataLoader(frame))
    assert [batch.dtype for batch in batches] == [batches[0].dtype] * 3
    assert batches[0].dtype.kind == "f"
    assert_array_equal(np.concatenate(batches), np.transpose([[1, 2, 3], wanted]))
    assert_array_equal(flux.unbatch(frame)[1], [2, wanted[1]])


def test_dummies_train_as_their_numbers_do(pd):
    frame = pd.get_dummies(pd.DataFrame({"area": [0.5, 1, 2, 3], "town": [*"abab"]}))
    model, y = flux.Dense(3, 1), np.ones((4, 1))
    twin, options = copy.deepcopy(model), {"shuffle": False, "compile": False}
    flux.fit(model, frame, y, flux.mse, **options)
    flux.fit(twin, frame.to_numpy(float), y, flux.mse, **options)
    assert_allclose(model(frame), twin(frame.to_numpy(float)))


@pytest.mark.parametrize("kind", ["text", "category", "mixed", "dates"])
def test_a_column_that_is_not_numbers_is_named(pd, kind, compiled):
    columns = {"text": ["a", "b"], "category": pd.Categorical([*"ab"]), "mixed": [1.5, "?"]}
    columns["dates"] = pd.to_datetime(["2020-01-01", "2020-01-02"])
    frame, model = pd.DataFrame({"area": [1.0, 2.0], "odd": columns[kind]}), flux.Dense(2, 1)
    message = "the column 'odd' holds ('|Timestamp)"
    with pytest.raises(TypeError, match=message):
        flux.fit(model, frame, np.ones((2, 1)), flux.mse, compile=compiled)
    with pytest.raises(TypeError, match=message):
        flux.predict(model, frame, compile=compiled)
    with pytest.raises(TypeError, match=message):
        model(frame)


def test_a_batch_with_text_gives_its_columns_by_name(pd):
    frame = pd.DataFrame({"area": np.float32([1, 2]), "town": ["a", None], "new": [True, False]})
    (batch,) = flux.DataLoader(frame, 2)
    for table in batch, flux.cpu(batch), pickle.loads(pickle.dumps(batch)), batch[::-1][::-1]:
        assert_array_equal(table[["new", "area"]], np.float32([[1, 1], [0, 2]]), strict=True)
        assert (table["town"] == "a").tolist() == [True, False]
    assert batch[:, 0].tolist() == [1, 2]
    with pytest.raises(KeyError, match="no columns called 'area'"):
        np.roll(batch, 1, axis=1)["area"]
