"""Reads the benchmark tables: CSV or Parquet files with the label in the column `class`.

Optional columns are `part`, which is `train` or `test`, and `subject_id`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from gapfield.core.arrays import Bools, Doubles
from gapfield.core.samples import FeatureSpace, Samples

DataOption = Annotated[Path, typer.Option(help="The directory of tables.")]


@dataclass(frozen=True)
class BenchmarkTable:
    samples: Samples
    categories: dict[str, list[str]]
    """By feature name. The list is empty for a numeric feature."""
    test_mask: Bools | None

    def to_frame(self, values: Doubles) -> pd.DataFrame:
        """Decode rows into a frame with the original column types."""
        return pd.DataFrame(
            {
                name: pd.Categorical.from_codes(
                    np.nan_to_num(column, nan=-1).astype(int), categories
                )
                if categories
                else column
                for (name, categories), column in zip(
                    self.categories.items(), values.T, strict=True
                )
            }
        )


def read_table(path: Path) -> BenchmarkTable:
    """A feature is numeric if all its values are numbers. In CSV, an empty cell is missing."""
    if path.suffix == ".csv":
        frame = pd.read_csv(
            path, keep_default_na=False, na_values=[""], dtype={"class": str}, low_memory=False
        )
    else:
        frame = pd.read_parquet(path)
    test_mask = (frame.pop("part") == "test").to_numpy() if "part" in frame else None
    groups = pd.factorize(frame.pop("subject_id"))[0] if "subject_id" in frame else None
    labels, classes = pd.factorize(frame.pop("class"), sort=True)
    columns, categories = zip(*(_encode_column(frame[name]) for name in frame), strict=True)
    samples = Samples(
        np.column_stack(columns),
        labels.astype(np.int32),
        FeatureSpace(np.array([*map(len, categories)], np.int32), len(classes)),
        groups=None if groups is None else groups.astype(np.int32),
    )
    return BenchmarkTable(samples, dict(zip(frame.columns, categories, strict=True)), test_mask)


def load_samples(directory: Path, name: str) -> Samples:
    return read_table(directory / f"{name}.csv").samples


def _encode_column(column: pd.Series) -> tuple[Doubles, list[str]]:
    if column.dtype.kind in "iuf":
        return column.to_numpy(np.float64), []
    codes, categories = pd.factorize(column.astype("str"), sort=True)
    return np.where(codes < 0, np.nan, codes), list(categories)
