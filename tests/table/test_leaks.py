import numpy as np
from sklearn.datasets import load_iris

from tests.tables import make_dataset


def find_leaks(columns):
    dataset = make_dataset({name: np.asarray(cells).tolist() for name, cells in columns.items()})
    notices = [notice for notice in dataset.notices if notice.code == "possible_leak"]
    names = {name for name in columns for notice in notices if f"'{name}'" in notice.message}
    assert {notice.field for notice in notices} <= names
    return names


def test_leaking_values_and_missingness_are_reported():
    rng = np.random.default_rng(0)
    y, noise = rng.integers(0, 2, 300), rng.normal(size=300)
    columns = {
        "copy": np.where(np.arange(300) < 3, "unsure", np.array(["no", "yes"])[y]),
        "ward": np.array(list("acebdf"))[3 * y + rng.integers(0, 3, 300)],
        "score": y + noise / 10,
        "bill": np.where(y, noise, np.nan),
        "useful": y + noise / 2,
        "noise": noise,
    }
    assert find_leaks({**columns, "y": y}) == {"copy", "ward", "score", "bill"}


def test_leak_is_detected_in_ten_rows():
    y = np.arange(10) % 2
    assert find_leaks({"copy": np.array(["no", "yes"])[y], "x": np.arange(10), "y": y}) == {"copy"}


def test_strong_features_and_rare_classes_are_not_leaks():
    values, y = load_iris(return_X_y=True)
    assert find_leaks({**dict(zip("abcd", values.T, strict=True)), "y": y}) == set()
    assert find_leaks({"x": np.random.default_rng(0).random(900), "y": np.arange(900) < 9}) == set()


def test_informative_ignored_column_is_reported():
    rng = np.random.default_rng(0)
    y, rows = np.sort(rng.integers(0, 2, 300)), rng.permutation(300)
    size = (100 + 30 * y + rng.normal(0, 20, 300)).astype(int)
    columns = {
        "lot": [f"L{high}-{row}" for high, row in zip(size, rows, strict=True)],
        "sku": [f"{['Ab', 'Cd'][label]}{row}" for row, label in zip(rows, y, strict=True)],
        "ticket": [f"T-{row}" for row in rows],
        "id": list(range(300)),
        "x": rng.random(300).tolist(),
        "y": y.tolist(),
    }
    notices = make_dataset(columns).notices
    assert {notice.field for notice in notices if notice.code == "informative_column"} == {
        "lot",
        "sku",
    }


def test_leak_over_several_columns_names_them():
    rng = np.random.default_rng(0)
    y, noise = rng.integers(0, 5, 300), rng.normal(size=300)
    one_hot = {f"outcome_{label}": (y == label) * 1 for label in range(1, 5)}
    assert find_leaks({**one_hot, "noise": noise, "y": y}) == set(one_hot)
    assert find_leaks({**one_hot, "noise": noise, "y": y > 0}) == set(one_hot)
    fees = {f"fee_{label}": np.where(y == label, noise, np.nan) for label in range(4)}
    assert find_leaks({**fees, "flag": (noise > 0) * 1, "y": y}) == set(fees)
    assert find_leaks({"a": one_hot["outcome_1"], "b": one_hot["outcome_2"], "y": y}) == set()


def test_many_sparse_columns_are_no_leak():
    rng = np.random.default_rng(0)
    columns = {f"word{index}": (rng.random(100) < 0.1) * 1 for index in range(300)}
    assert find_leaks({**columns, "y": np.arange(100) < 10}) == set()
