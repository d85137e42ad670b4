"""A table with planted values, and a search for them in bytes and arrays."""

import numpy as np

from gapfield.core.model.model_file import ModelFile

PLANTED_NUMBERS = {"income": (987_654.321, 51_234.5678), "debt": (-7.7654321, 0.123456789)}
"""In each column, an extreme and an ordinary value."""
PLANTED_TEXTS = ("zanzibar", "loan-00007", "client-0003")
"""A rare category, a key and an id."""
FIELDS = {"target": "outcome", "key": "loan", "time": "day"}


def generate_loans(row_count=400, seed=0, first_index=0):
    """Each client has four loans. The loans with the indices 0 to 2 have the planted values."""
    rng = np.random.default_rng(seed)
    records = []
    for index in range(first_index, first_index + row_count):
        income, debt = rng.normal(50_000, 9_000), rng.normal()
        risk = 2 * debt - (income - 50_000) / 9_000 + 2 * np.sin(index // 4) + rng.logistic()
        records.append(
            {
                "loan": f"loan-{index:05}",
                "client_id": f"client-{index // 4:04}",
                "day": index // 10,
                "income": round(income, 4),
                "debt": round(debt, 9),
                "region": str(rng.choice(["north", "south", "east"])),
                "outcome": "bad" if risk > 0 else "good",
            }
        )
    if first_index == 0:
        for name, numbers in PLANTED_NUMBERS.items():
            records[0][name], records[1][name] = numbers
        records[1]["region"], records[2]["region"] = "Zanzibar", "zanzibar"
    return records


def find_planted_values(data):
    """Return the planted values that `data` contains, as text or as binary floats."""
    matches = [text for text in PLANTED_TEXTS if text.encode() in data.lower()]
    for number in np.ravel([*PLANTED_NUMBERS.values()]).tolist():
        forms = (
            repr(number)[:9].encode(),
            np.float64(number).tobytes(),
            np.float32(number).tobytes(),
        )
        matches += [number] * any(form in data for form in forms)
    return matches


def find_row_arrays(data, records):
    """Return the arrays in a model file that hold most of a column under any affine scaling.

    The ratio of two adjacent gaps between sorted values does not depend on the scaling.
    """

    def compute_gap_ratios(values):
        gaps = np.diff(np.unique(values[np.isfinite(values)].astype(np.float64)))
        return np.log(gaps[1:] / gaps[:-1])

    columns = [np.array([record[name] for record in records]) for name in PLANTED_NUMBERS]
    patterns = [compute_gap_ratios(column)[20:40] for column in columns]
    names = []
    for name, array in ModelFile.from_bytes(data).arrays.items():
        if array.dtype.kind != "f" or array.size < len(records):
            continue
        lanes = [array, *(np.moveaxis(array, axis, 0) for axis in range(array.ndim))]
        for values in [array, *(lane for axis in lanes[1:] if len(axis) < 20 for lane in axis)]:
            if len(ratios := compute_gap_ratios(values)) >= 20:
                windows = np.lib.stride_tricks.sliding_window_view(ratios, 20)
                errors = [np.abs(windows - pattern).mean(axis=1).min() for pattern in patterns]
                names += [name] * bool(min(errors) < 0.1)
    return sorted(set(names))
