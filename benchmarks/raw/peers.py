"""Fits the peers to each table, and appends their skill to a file.

AutoGluon pins its own versions of pandas and scikit-learn, so run this in a separate environment
with `skrub lightgbm xgboost autogluon.tabular typer`.
"""

import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from lightgbm import LGBMClassifier, early_stopping
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, SplineTransformer
from skrub import TableVectorizer
from threadpoolctl import threadpool_limits

from benchmarks.raw.scenarios import Predict, measure_skill, read_split

MASKED_LEVELS = (0.25, 0.5)
MIN_TEXT_CARDINALITY = 100
DATE_PATTERN = r"\d+[-/]\d+[-/]\d+([ T].*)?|[A-Z][a-z]+ \d+, \d{4}"


class DateParser:
    """Parses a table's date columns, and adds the days between each pair."""

    def __init__(self, features: pd.DataFrame, as_parts: bool) -> None:
        self.as_parts, self.formats = as_parts, {}
        self.dtypes = {
            name: float if column.dtype.kind in "if" else object
            for name, column in features.items()
        }
        for name, column in features.select_dtypes(exclude="number").items():
            texts = column.dropna().astype(str).str.strip()
            if texts.str.fullmatch(DATE_PATTERN).mean() > 0.9:
                day_first = texts.str.match(r"(1[3-9]|[23]\d)/").any()
                self.formats[name] = pd.tseries.api.guess_datetime_format(texts.iloc[0], day_first)

    def transform(self, features: pd.DataFrame) -> pd.DataFrame:
        features, dates = features.astype(self.dtypes), {}
        for name, date_format in self.formats.items():
            texts = features.pop(name).astype("string").str.strip()
            parsed = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
            parsed = parsed.dt.tz_localize(None)
            for other, other_dates in dates.items():
                features[f"{name} since {other}"] = (parsed - other_dates) / pd.Timedelta(days=1)
            dates[name] = parsed
            if self.as_parts:
                for part in ("year", "dayofyear", "dayofweek", "hour"):
                    features[f"{name} {part}"] = getattr(parsed.dt, part).astype(float)
            else:
                features[name] = parsed
        return features


def add_masked_copies(table: pd.DataFrame, levels: tuple[float, ...]) -> pd.DataFrame:
    rng, is_feature = np.random.default_rng(1), table.columns != "class"
    copies = [table.mask((rng.random(table.shape) < level) & is_feature) for level in levels]
    return pd.concat([table, *copies], ignore_index=True)


def mark_last_fifth(row_count: int, copy_count: int) -> np.ndarray:
    return np.tile(np.arange(row_count) >= row_count * 0.8, 1 + copy_count)


def fit_skrub(train: pd.DataFrame, levels: tuple[float, ...] = ()) -> Predict:
    parser, rows = DateParser(train.drop(columns="class"), False), add_masked_copies(train, levels)
    labels, vectorizer = rows.pop("class").to_numpy(), TableVectorizer()
    inputs = vectorizer.fit(parser.transform(rows[: len(train)])).transform(parser.transform(rows))
    inputs, held_out = inputs.to_numpy(np.float32), mark_last_fifth(len(train), len(levels))
    model = LGBMClassifier(
        n_estimators=1500, learning_rate=0.05, colsample_bytree=0.8, verbose=-1, n_jobs=1
    )
    model.fit(
        inputs[~held_out],
        labels[~held_out],
        eval_set=[(inputs[held_out], labels[held_out])],
        callbacks=[early_stopping(50, verbose=False)],
    )
    model.set_params(n_estimators=model.best_iteration_).fit(inputs, labels)
    return lambda queries: model.predict_proba(
        vectorizer.transform(parser.transform(queries)).to_numpy(np.float32)
    )


def fit_tfidf(train: pd.DataFrame, levels: tuple[float, ...] = (), fine: bool = False) -> Predict:
    """`fine` has more knots and weaker penalties, which suits some tables and not others."""
    knot_count, max_iterations = (10, 1000) if fine else (5, 300)
    strengths = (0.1, 0.3, 1.0, 3.0) if fine else (0.03, 0.1, 0.3, 1.0, 3.0)
    parser, rows = DateParser(train.drop(columns="class"), True), add_masked_copies(train, levels)
    labels, original = rows.pop("class").to_numpy(), parser.transform(rows[: len(train)])
    numbers = [name for name in original.select_dtypes("number") if original[name].nunique() > 1]
    strings = list(original.select_dtypes(exclude="number"))
    texts = [
        name
        for name in strings
        if original[name].nunique() > MIN_TEXT_CARDINALITY
        and original[name].dropna().str.contains("[ ,]").mean() > 0.1
    ]

    def prepare_columns(features: pd.DataFrame) -> pd.DataFrame:
        features = parser.transform(features)
        return features.assign(**{name: features[name].fillna("").astype(str) for name in strings})

    splines = make_pipeline(
        QuantileTransformer(random_state=0),
        SimpleImputer(strategy="median"),
        SplineTransformer(n_knots=knot_count),
    )
    words = partial(TfidfVectorizer, ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    vectorizer = make_column_transformer(
        (splines, numbers),
        (MissingIndicator(features="all"), numbers),
        (OneHotEncoder(handle_unknown="ignore", min_frequency=3), strings),
        *((words(), name) for name in texts),
        sparse_threshold=1,
    )
    inputs = vectorizer.fit(prepare_columns(rows[: len(train)])).transform(prepare_columns(rows))
    held_out = mark_last_fifth(len(train), len(levels))

    def measure_loss(strength: float) -> float:
        model = LogisticRegression(C=strength, max_iter=max_iterations)
        model.fit(inputs[~held_out], labels[~held_out])
        probabilities = model.predict_proba(inputs[held_out])
        return log_loss(labels[held_out], probabilities, labels=model.classes_)

    strength = min(strengths, key=measure_loss)
    model = LogisticRegression(C=strength, max_iter=max_iterations).fit(inputs, labels)
    return lambda queries: model.predict_proba(vectorizer.transform(prepare_columns(queries)))


def fit_autogluon(train: pd.DataFrame) -> Predict:
    from autogluon.tabular import TabularPredictor

    features = train.drop(columns="class")
    parser, directory = DateParser(features, False), tempfile.TemporaryDirectory()
    model = TabularPredictor("class", eval_metric="log_loss", path=directory.name, verbosity=0)
    model.fit(
        parser.transform(features).assign(**{"class": train["class"]}),
        hyperparameters={"GBM": {}, "XGB": {}, "RF": {}, "XT": {}},
        num_cpus=1,
    )
    model.persist()

    def predict(queries: pd.DataFrame, _directory: object = directory) -> np.ndarray:
        return model.predict_proba(parser.transform(queries)).sort_index(axis=1).to_numpy()

    return predict


PEERS = {
    "skrub": fit_skrub,
    "skrub_masked": partial(fit_skrub, levels=MASKED_LEVELS),
    "tfidf": fit_tfidf,
    "tfidf_masked": partial(fit_tfidf, levels=MASKED_LEVELS),
    "tfidf_fine": partial(fit_tfidf, fine=True),
    "tfidf_fine_masked": partial(fit_tfidf, levels=MASKED_LEVELS, fine=True),
    "autogluon": fit_autogluon,
}


def main(
    data: Annotated[Path, typer.Option(help="The directory of tables.")],
    output: Annotated[Path, typer.Option(help="The TSV file. Results that it has are skipped.")],
) -> None:
    threadpool_limits(1)
    warnings.simplefilter("ignore")
    results = pd.read_csv(output, sep="\t").to_dict("records") if output.exists() else []
    for peer, fit_peer in PEERS.items():
        for path in sorted(data.glob("*.csv.gz")):
            key = {"table": path.name.removesuffix(".csv.gz"), "peer": peer}
            if not any(key.items() <= result.items() for result in results):
                train, test = read_split(path)
                start = time.process_time()
                predict = fit_peer(train)
                seconds = time.process_time() - start
                results.append(key | {"seconds": seconds} | measure_skill(predict, train, test))
                pd.DataFrame(results).round(2).to_csv(output, sep="\t", index=False)


if __name__ == "__main__":
    typer.run(main)
