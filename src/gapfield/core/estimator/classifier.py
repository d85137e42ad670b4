"""The Python API: a scikit-learn classifier that wraps `prepare_fit` and `Model`."""

import os
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from gapfield.core.arrays import Doubles, Indices
from gapfield.core.errors import InputError
from gapfield.core.estimator.frames import (
    Frame,
    generate_column_names,
    list_role_vectors,
    read_frame,
    read_vector,
)
from gapfield.core.estimator.labels import convert_to_classes, encode_labels, extract_class_labels
from gapfield.core.estimator.parameters import (
    FitRecord,
    build_query_rules,
    build_table_rules,
    check_choices,
    read_fit_record,
    serialize_parameters,
    store_fit_record,
)
from gapfield.core.estimator.process_state import limit_blas_threads
from gapfield.core.estimator.training import TrainingTable, build_ignored_column_notices
from gapfield.core.files import write_atomically
from gapfield.core.json_model import Label
from gapfield.core.methods import DEFAULT_METHOD
from gapfield.core.model import reports
from gapfield.core.model.fitted_model import Model, PredictionBatch
from gapfield.core.model.fitting import prepare_fit
from gapfield.core.model.model_file import ModelFile
from gapfield.core.model.predictions import ExplainedPrediction, build_explanations
from gapfield.core.notices import Notice
from gapfield.core.options import (
    BadValues,
    EvaluateOptions,
    Mechanism,
    SplitRule,
    UnknownFields,
    get_options,
)
from gapfield.core.table.limits import NO_LIMITS
from gapfield.core.table.names import format_values
from gapfield.core.table.queries import Queries
from gapfield.core.table.raw_table import to_list
from gapfield.core.table.schema import format_label

ColumnKey = Hashable
"""A column's label or index."""

SUBGROUP_COLUMN = "<by>"


class GapfieldWarning(UserWarning):
    """A warning that the service would include in its response."""

    def __init__(self, notice: Notice) -> None:
        super().__init__(notice)
        self.code, self.field, self.rows = notice.code, notice.field, notice.rows

    def __str__(self) -> str:
        return str(self.args[0].message)


class GapfieldClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Classify records with missing fields.

    `X` is a pandas, polars or Arrow table, a list of records, or an array. NaN and None are
    missing values. Each parameter corresponds to the service's parameter of the same name.

    Parameters
    ----------
    method : "auto", "efc", "gfc" or "fwpd"
    options : The method's options, by name. Omitted ones are chosen by validation.
    numeric, categorical, text, datetime, ignore : Columns that are exempt from type inference.
    group, time, weight : The column of X that contains each row's subject, time or weight.
    split : "rows" holds rows out at random, and detects no copies, subjects or change over time.
    missing_values : Further values that count as missing, for all columns or by column.
    default_missing_values : False reads "NA", "?", -999 and the like as values.
    bad_values : "missing" treats an unreadable cell as missing instead of raising an error.
    unknown_fields : "ignore" skips query columns that the training table did not have.
    name : Free text for the model card.

    Attributes
    ----------
    classes_ : The sorted labels, in the order of the columns of `predict_proba`.
    card_ : The model card: the training table's description and the validation scores.
    n_features_in_, feature_names_in_ : The columns of X.
    """

    __module__ = "gapfield"  # The public path, which pickles and skops' trusted types record.

    # With metadata routing enabled, the groups that a splitter receives also reach `fit`.
    __metadata_request__fit: ClassVar = {"groups": True}

    # scikit-learn requires an explicit signature. A test compares it with `core.options`.
    def __init__(
        self,
        method: str = DEFAULT_METHOD,
        *,
        options: Mapping[str, object] | None = None,
        numeric: Sequence[ColumnKey] | None = None,
        categorical: Sequence[ColumnKey] | None = None,
        text: Sequence[ColumnKey] | None = None,
        datetime: Sequence[ColumnKey] | None = None,
        ignore: Sequence[ColumnKey] | None = None,
        group: ColumnKey | None = None,
        time: ColumnKey | None = None,
        weight: ColumnKey | None = None,
        split: SplitRule | None = None,
        missing_values: Sequence[object] | Mapping[ColumnKey, Sequence[object]] | None = None,
        default_missing_values: bool | None = None,
        bad_values: BadValues = "error",
        unknown_fields: UnknownFields = "error",
        name: str | None = None,
    ) -> None:
        self.method = method
        self.options = options
        self.numeric = numeric
        self.categorical = categorical
        self.text = text
        self.datetime = datetime
        self.ignore = ignore
        self.group = group
        self.time = time
        self.weight = weight
        self.split = split
        self.missing_values = missing_values
        self.default_missing_values = default_missing_values
        self.bad_values = bad_values
        self.unknown_fields = unknown_fields
        self.name = name

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to the labels `y`, or to the column of X named `y`. NaN and None are unlabeled.

        Each distinct value of a vector is a class. A column is read by the rules for tables.
        `groups` identifies the subject of each row, such as the patient of each visit.
        """
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None.")
        if not isinstance(self.options or {}, Mapping):
            raise TypeError(f"options must be a dict, got {type(self.options).__name__}.")
        if not isinstance(self.name or "", str):
            raise TypeError(f"name must be a string, got {type(self.name).__name__}.")
        # A parameter grid may contain numpy scalars.
        options = {key: np.asarray(value).tolist() for key, value in (self.options or {}).items()}
        has_own_split = self.group is not None or self.split == "rows"
        if has_own_split and get_config()["enable_metadata_routing"]:
            groups = None  # They were meant for the splitter.
        prepare = partial(
            prepare_fit, limits=NO_LIMITS, name=self.name, method=self.method, options=options
        )
        with _convert_input_errors(), limit_blas_threads():
            frame = read_frame(X)
            rules = build_table_rules(vars(self), frame)
            training = TrainingTable.from_arguments(frame, y, sample_weight, groups, rules)
            job, notices = training.prepare_job(prepare)
            model = job.run()
        literal_labels = training.literal_labels
        literal_values = literal_labels.sort_values(model.schema) if literal_labels else None
        labels = extract_class_labels(training.label_cells, y, model.schema, literal_values)
        columns = [name for name in frame.columns if not (isinstance(y, str) and name == y)]
        parameters = serialize_parameters(vars(self), frame)
        self._fit_record = FitRecord(parameters=parameters, literal_values=literal_values)
        self._set_model(model, labels, columns, frame.has_names)
        _emit_warnings([*notices, *build_ignored_column_notices(model.card), *model.card.warnings])
        return self

    def predict_proba(self, X: Any) -> Doubles:
        """Return each record's memberships, which sum to 1, in the order of `classes_`."""
        return self._predict_batch(X).memberships.take(self._class_codes, axis=1)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class with the largest membership."""
        memberships = self._predict_batch(X).memberships.take(self._class_codes, axis=1)
        return np.asarray(self.classes_[memberships.argmax(axis=1)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labeled rows. `y` is read as the fit's labels were."""
        memberships = self._predict_batch(X).memberships.take(self._class_codes, axis=1)
        with _convert_input_errors():
            frame = read_frame(X)
            cells = read_vector(y, "y", frame)
            codes = encode_labels(cells, self._model.schema, self._fit_record.literal_values)
            if not (labeled_mask := ~np.isnan(codes)).any():
                raise InputError("y has no labeled row to score.")
            if sample_weight is not None:
                weights = to_list(read_vector(sample_weight, "sample_weight", frame))
                sample_weight = np.array(weights, np.float64)[labeled_mask]
        predicted_codes = self._class_codes[memberships[labeled_mask].argmax(axis=1)]
        expected_codes = codes[labeled_mask].astype(np.int64)
        return float(accuracy_score(expected_codes, predicted_codes, sample_weight=sample_weight))

    def predict_set(self, X: Any, coverage: float = 0.9) -> list[list[Any]]:
        """Return prediction sets, which contain the true class with probability `coverage`."""
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be in (0, 1), got {coverage}.")
        masks = self._predict_batch(X, coverage=coverage).plausible
        assert masks is not None
        return [self.classes_[mask].tolist() for mask in masks[:, self._class_codes]]

    def decide(self, X: Any, costs: Mapping[Any, float]) -> NDArray[Any]:
        """Return the class with the least expected cost. Missing a class costs 1 by default."""
        decisions = self._predict_batch(X, costs=costs).decisions
        return self.classes_.take(np.argsort(self._class_codes)[decisions])

    def score_novelty(self, X: Any) -> Doubles:
        """Return the share of held-out training records that are more typical than each record."""
        with _convert_input_errors(), limit_blas_threads():
            queries = self._bind_queries(X)
            novelty = self._model.predictor.density.score_novelty(queries.values)
        _emit_warnings(queries.notices)
        return novelty

    def explain(
        self,
        X: Any,
        about: Any = None,
        *,
        costs: Mapping[Any, float] | None = None,
        prices: Sequence[Mapping[str, Any]] | None = None,
        novelty: bool = False,
        sources: bool = False,
    ) -> list[ExplainedPrediction]:
        """Return each record's prediction, with its evidence and the fields to ask for next.

        `about` is the class to explain. The default is each record's predicted label. `prices` is
        a list such as `[{"features": ["ast", "alt"], "price": 40}]`. With `costs` too, `ask_next`
        has only the entries that are worth their price. `sources` adds the most similar training
        rows, which needs the training table for `auto`.
        """
        batch = self._predict_batch(X, costs=costs, novelty=novelty)
        label = None if about is None else self._to_label(about)
        with _convert_input_errors(), limit_blas_threads():
            return build_explanations(batch, sources, about=label, prices=prices)

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        levels: Iterable[float] = (),
        mechanism: Mechanism = "mcar",
        costs: Mapping[Any, float] | None = None,
        against: "GapfieldClassifier | None" = None,
        by: Any = None,
    ) -> dict[str, Any]:
        """Score the model on labeled records. Without `y`, X must contain the target column.

        `sample_weight` and `groups` require a model that was fitted with them. The model is scored
        again at each of the deficiency `levels`, and compared with the fitted classifier `against`
        on the rows that are in neither training set. `by` adds the scores of subgroups: it is a
        column of X, or has a value for each record.
        """
        levels = list(levels)
        if not all(0 <= level <= 1 for level in levels):
            raise ValueError(f"levels must be in [0, 1], got {levels}.")
        check_choices(get_options(EvaluateOptions), {"mechanism": mechanism})
        if against is not None:
            check_is_fitted(against)
        with _convert_input_errors(), limit_blas_threads():
            frame = self._read_query_frame(X)
            other_model = None if against is None else against._model
            schemas = [model.schema for model in (self._model, other_model) if model]
            for role, argument, values in list_role_vectors(y, sample_weight, groups):
                if getattr(self._model.schema, role) is None:
                    raise InputError(
                        f"Got {argument}, but the model was fitted without {argument}."
                    )
                names = filter(None, (getattr(schema, role) for schema in schemas))
                cells = read_vector(values, argument, frame)
                if role == "target" and (literal_values := self._fit_record.literal_values):
                    cells = convert_to_classes(cells, self._model.schema, literal_values)
                frame = replace(frame, columns=frame.columns | dict.fromkeys(names, cells))
            if isinstance(by, str | Integral):
                by = frame.get_column_name(by)
            elif by is not None:
                columns = {SUBGROUP_COLUMN: read_vector(by, "by", frame)}
                frame, by = replace(frame, columns=frame.columns | columns), SUBGROUP_COLUMN
            report = reports.evaluate_model(
                self._model,
                frame.to_table(),
                build_query_rules(vars(self)),
                NO_LIMITS,
                levels=levels,
                mechanism=mechanism,
                costs=self._convert_costs(costs),
                against=other_model,
                by=by,
            )
        _emit_warnings(report.warnings)
        return report.to_dict()

    def drift(self, X: Any) -> dict[str, Any]:
        """Report each feature's shift from the training distribution, and list the `drifted`."""
        with _convert_input_errors():
            queries = self._bind_queries(X)
            return reports.build_drift_report(self._model, [queries]).to_dict()

    def save(self, path: str | os.PathLike[str], include_rows: bool = False) -> None:
        """Write a model file for `load`, the commands and `POST /models/import`.

        `include_rows` adds the training table. A file with rows is readable by its owner alone.
        """
        check_is_fitted(self)
        model = self._model.replace_name(self.name)
        with _convert_input_errors():
            model_file = model.export_file(include_rows)
        metadata = model_file.metadata | store_fit_record(self._fit_record, vars(self))
        with write_atomically(Path(path), include_rows or model.card.contains_rows) as file:
            file.write(replace(model_file, metadata=metadata).to_bytes())
        _emit_warnings(model.build_export_notices(include_rows))

    @property
    def card_(self) -> dict[str, Any]:
        check_is_fitted(self)
        return self._model.replace_name(self.name).card.to_dict()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Hold the model as the bytes of its file, so that skops need trust only this class."""
        state = dict(super().__getstate__())
        if "_model" in state:
            state["_model"] = self._model.export_file(include_rows=False).to_bytes()
            state["_fit_record"] = self._fit_record.model_dump()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_model" in state:
            with _convert_input_errors():
                self._model = Model.from_file(ModelFile.from_bytes(state["_model"]))
            self._fit_record = FitRecord(**state["_fit_record"])

    def _set_model(
        self,
        model: Model,
        labels: NDArray[Any],
        columns: list[str],
        has_names: bool,
    ) -> None:
        """Set the fitted attributes. `labels` has the model's order and the caller's types."""
        self._model, self._columns = model, columns
        try:
            self._class_codes: Indices = np.argsort(labels)
        except TypeError:  # Strings and numbers are not comparable.
            self._class_codes = np.arange(len(labels))
        self.classes_ = labels[self._class_codes]
        self.n_features_in_ = len(columns)
        self.__dict__.pop("feature_names_in_", None)
        if has_names:
            self.feature_names_in_ = np.array(columns, object)

    def _read_query_frame(self, X: Any) -> Frame:
        check_is_fitted(self)
        frame, has_names = read_frame(X), hasattr(self, "feature_names_in_")
        if (matched := frame.match_columns(self._columns, has_names, self._model.schema)) is None:
            raise InputError(
                f"X has {len(frame.columns)} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input: {format_values(self._columns)}."
            )
        return matched

    def _bind_queries(self, X: Any) -> Queries:
        table = self._read_query_frame(X).to_table()
        return self._model.bind_queries(table, build_query_rules(vars(self)), NO_LIMITS)

    def _predict_batch(
        self,
        X: Any,
        coverage: float | None = None,
        costs: Mapping[Any, float] | None = None,
        novelty: bool = False,
    ) -> PredictionBatch:
        with _convert_input_errors():
            queries = self._bind_queries(X)
            batch = self._model.predict(
                queries, coverage, self._convert_costs(costs), novelty=novelty
            )
        _emit_warnings(batch.notices, stacklevel=4)
        return batch

    def _to_label(self, value: Any) -> Label:
        """Convert an element of `classes_`, which may be a date, to the model's label."""
        for code, class_value in zip(map(int, self._class_codes), self.classes_, strict=True):
            if class_value == value:
                return self._model.schema.classes[code]
        return str(value)

    def _convert_costs(self, costs: Mapping[Any, float] | None) -> dict[str, float] | None:
        if costs is None:
            return None
        return {format_label(self._to_label(value)): cost for value, cost in costs.items()}


def load(path: str | os.PathLike[str]) -> GapfieldClassifier:
    """Load a model file written by `save`, `gapfield fit` or `GET /models/{id}/export`."""
    with _convert_input_errors(), limit_blas_threads():
        file = ModelFile.from_bytes(Path(path).read_bytes(), str(path))
        model = Model.from_export(file)
        record = read_fit_record(file, model.schema)
    card, schema = model.card, model.schema
    feature_names = [feature.name for feature in schema.posted_features]
    # A model fitted to an array accepts arrays of the same width, ignored columns included.
    all_names = set(schema.names)
    generated_names = list(takewhile(all_names.__contains__, generate_column_names(len(all_names))))
    has_names = not set(feature_names) <= set(generated_names)
    classes = record.literal_values or schema.classes
    types = set(map(type, classes))
    labels = np.array(classes, None if types <= {int, float} or types == {bool} else object)
    classifier = GapfieldClassifier(card.method, options=card.options or None, name=card.name)
    classifier.set_params(**record.parameters)
    classifier._fit_record = record
    columns = feature_names if has_names else generated_names
    classifier._set_model(model, labels, columns, has_names)
    return classifier


def _emit_warnings(notices: Iterable[Notice], stacklevel: int = 3) -> None:
    for notice in notices:
        warnings.warn(GapfieldWarning(notice), stacklevel=stacklevel)


@contextmanager
def _convert_input_errors() -> Iterator[None]:
    """Raise `ValueError` for invalid input, as scikit-learn's tools expect."""
    try:
        yield
    except InputError as error:
        raise ValueError(error.detail) from None
