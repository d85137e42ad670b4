"""The fitted model that the estimator, the commands and the service share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from gapfield.core.arrays import Bools, Doubles, Indices
from gapfield.core.errors import DamagedModelError, ErrorCode, InputError
from gapfield.core.inputs.mapping import InputMapping, concatenate_texts
from gapfield.core.json_model import Label
from gapfield.core.methods.protocol import Parameters
from gapfield.core.model import drift, migrations
from gapfield.core.model.card import ModelCard, diff_schemas
from gapfield.core.model.fingerprints import Fingerprints
from gapfield.core.model.model_file import ModelFile
from gapfield.core.model.predictor import Predictor
from gapfield.core.model.source_finder import SourceFinder
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.options import QueryRules
from gapfield.core.table.binding import Binder
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.limits import Limits
from gapfield.core.table.names import format_value, format_values
from gapfield.core.table.queries import Queries
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.schema import Schema, build_class_vocabulary, format_label

Records = RawTable | list[Any] | None
"""A request's table or list of records, if it has one."""
_PARAMETERS_ADAPTER: TypeAdapter[Parameters] = TypeAdapter(Parameters)


@dataclass(slots=True)
class PredictionBatch:
    """The predictions for a batch of queries, as arrays with a row for each query."""

    model: "Model"
    queries: Queries
    memberships: Doubles
    notices: tuple[Notice, ...]
    plausible: Bools | None = None
    decisions: Indices | None = None
    histograms: Doubles | None = None
    """The histograms of the features, if the queries were checked for drift."""
    class_costs: Doubles | None = None
    novelty: Doubles | None = None


@dataclass(frozen=True, eq=False)
class Model:
    card: ModelCard
    schema: Schema
    predictor: Predictor
    baseline: drift.Baseline
    fingerprints: Fingerprints
    dataset: Dataset | None = None
    """The training table, where it is at hand. Only `export_file` serializes it."""

    @cached_property
    def binder(self) -> Binder:
        return Binder(self.schema, self.predictor.inputs)

    @cached_property
    def feature_indices(self) -> dict[str, int]:
        return {feature.name: index for index, feature in enumerate(self.schema.features)}

    @cached_property
    def source_finder(self) -> SourceFinder:
        dataset = None if self.predictor.sources else self.require_dataset("sources")
        return SourceFinder(self.card, self.schema, self.predictor, dataset)

    def require_dataset(self, parameter: str) -> Dataset:
        if self.dataset is None:
            raise build_missing_rows_error(self.card.dataset_version, parameter)
        return self.dataset

    def drop_rows(self) -> Self:
        """Return the model without its training table, and without anything that quotes it."""
        card = self.card.redact_warnings("The details are in the card that the fit returned.")
        return replace(self, card=card, fingerprints=self.fingerprints.drop_indexes(), dataset=None)

    def export_file(self, include_rows: bool) -> ModelFile:
        if include_rows:
            return self.to_file(self.require_dataset("include_rows").to_bytes())
        return self.drop_rows().to_file()

    def build_export_notices(self, include_rows: bool) -> tuple[Notice, ...]:
        """Warn if a file that was to have no training table contains rows all the same."""
        if include_rows or not self.card.contains_rows:
            return ()
        message = (
            f"The file contains training rows, which are the sources of this '{self.card.method}' "
            "model. A newly fitted 'auto' model contains none."
        )
        return (Notice(WarningCode.CONTAINS_ROWS, message),)

    def bind_queries(self, records: Records, rules: QueryRules, limits: Limits) -> Queries:
        """Match the records' fields to the model's features, and encode their cells."""
        if records is None:
            message = "The request has no records. Send 'records' or a table file."
            raise InputError(message, parameter="records")
        limits.check_limit("max_memberships", len(records) * len(self.schema.classes))
        if isinstance(records, list):
            return self.binder.bind_records(records, rules, limits.queries)
        return self.binder.bind_table(records, rules, limits.queries)

    def predict_memberships(self, queries: Queries) -> Doubles:
        return self.predictor.predict_memberships(queries.values, queries.texts)

    def predict_batch_memberships(self, batches: Sequence[Queries]) -> list[Doubles]:
        """Score several small batches in one call, to share its overhead."""
        if len(batches) == 1:
            return [self.predict_memberships(batches[0])]
        values = np.concatenate([queries.values for queries in batches])
        texts = concatenate_texts([queries.texts for queries in batches])
        memberships = self.predictor.predict_memberships(values, texts)
        offsets = accumulate((len(queries.values) for queries in batches), initial=0)
        return [memberships[start:end] for start, end in pairwise(offsets)]

    def predict(
        self,
        queries: Queries,
        coverage: float | None = None,
        costs: Mapping[str, float] | None = None,
        check_drift: bool = True,
        memberships: Doubles | None = None,
        novelty: bool = False,
    ) -> PredictionBatch:
        """Predict memberships, with prediction sets for `coverage` and decisions for `costs`.

        Pass `memberships` if they have already been computed.
        """
        if memberships is None:
            memberships = self.predict_memberships(queries)
        batch = PredictionBatch(self, queries, memberships, queries.notices)
        if coverage:
            batch.plausible = self.predictor.predict_sets(queries.values, memberships, coverage)
        if costs is not None:
            batch.class_costs = self.parse_costs(costs)
            batch.decisions = decide_classes(memberships, batch.class_costs)
        if novelty:
            batch.novelty = self.predictor.density.score_novelty(queries.values)
        if check_drift and len(memberships) >= drift.MIN_RECORDS:
            batch.histograms = self.compute_histograms(queries)
            batch.notices += self.build_drift_notices(batch.histograms)
        return batch

    def get_class_code(self, label: Label, parameter: str) -> int:
        """Return the index of the class `label`, which came from the request's `parameter`."""
        code = build_class_vocabulary(self.schema.classes).find_code(format_label(label).strip())
        if code is None:
            raise InputError(
                f"Invalid parameter '{parameter}': expected one of the classes "
                f"{format_values(self.schema.classes)}, got {format_value(label)}.",
                code=ErrorCode.INVALID_PARAMETER,
                parameter=parameter,
            )
        return code

    def parse_costs(self, costs: Mapping[str, float]) -> Doubles:
        """Return the cost of missing each class, by class code. The default cost is 1."""
        class_costs = np.ones(len(self.schema.classes))
        for label, cost in costs.items():
            class_costs[self.get_class_code(label, "costs")] = cost
        if not (np.isfinite(class_costs).all() and class_costs.min() >= 0 and class_costs.any()):
            raise InputError(
                "Invalid parameter 'costs': expected finite non-negative numbers that are not "
                f"all 0, got {format_value(dict(costs))}.",
                code=ErrorCode.INVALID_PARAMETER,
                parameter="costs",
            )
        return class_costs

    def compute_histograms(self, queries: Queries) -> Doubles:
        unseen_counts = {
            self.feature_indices[name]: count for name, count in queries.unseen.items()
        }
        values = queries.values
        if not self.predictor.inputs.is_identity:
            values = drift.select_drift_values(self.schema, values, queries.texts)
        return self.baseline.compute_histograms(values, unseen_counts)

    def find_drifted_features(self, histograms: Doubles) -> list[str]:
        """Return the names of the drifted features, by descending importance."""
        features = [
            self.schema.features[index] for index in self.baseline.find_drifted_features(histograms)
        ]
        names = [feature.name for feature in features if feature.is_monitored]
        if not names:
            return names
        importance = {feature.name: feature.importance for feature in self.card.features}
        return sorted(names, key=lambda name: -(importance.get(name) or 0))

    def build_drift_notices(self, histograms: Doubles) -> tuple[Notice, ...]:
        return tuple(
            Notice(
                WarningCode.DRIFT,
                f"{format_value(name)} differs from its training distribution.",
                name,
            )
            for name in self.find_drifted_features(histograms)
        )

    def replace_name(self, name: str | None) -> Self:
        return replace(self, card=self.card.model_copy(update={"name": name}))

    def to_file(self, dataset: bytes | None = None) -> ModelFile:
        """For an export, `dataset` is the result of `Dataset.to_bytes`."""
        metadata = {
            "card": self.card.to_dict(),
            "schema": self.schema.to_json().decode(),
            "parameters": dict(self.predictor.classifier.parameters),
        }
        arrays = {**self.predictor.arrays, **self.baseline.arrays, **self.fingerprints.arrays}
        return ModelFile(metadata, arrays, dataset)

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        """Load a model from an untrusted file.

        A file of format 1 must contain its dataset, from which the newer arrays are derived.
        """
        try:
            card = ModelCard.model_validate(file.metadata.get("card"))
            stored_parameters = file.metadata.get("parameters", card.parameters)
            parameters = _PARAMETERS_ADAPTER.validate_python(stored_parameters)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise DamagedModelError(f"The model file's card is invalid: {reason}.") from None
        schema = Schema.from_json(str(file.metadata.get("schema")).encode())
        space, arrays = schema.space, file.arrays
        if file.version == 1:
            parameters, arrays = migrations.migrate_format_1(card.method, space, parameters, arrays)
            dataset = file.read_dataset()
            _check_columns(schema, dataset.schema)
            fingerprints = Fingerprints.fit(dataset, dataset.to_samples())
            arrays = {
                **arrays,
                **drift.Baseline.from_dataset(dataset).arrays,
                **fingerprints.arrays,
            }
        if file.version <= 2:
            arrays = migrations.migrate_format_2(card.method, space, arrays)
        if file.version <= 3:
            arrays = {**arrays, **migrations.cap_set_thresholds(card.method, space, arrays)}
            arrays = {**arrays, **migrations.derive_prototypes(space, arrays)}
        inputs = InputMapping.from_arrays(schema, arrays)
        predictor = Predictor.from_arrays(card.method, space, parameters, arrays, inputs)
        baseline = drift.Baseline.from_arrays(space, arrays)
        return cls(card, schema, predictor, baseline, Fingerprints.from_arrays(arrays))

    @classmethod
    def from_export(cls, file: ModelFile) -> Self:
        """Load a model with its dataset, if the file has one, and check their consistency."""
        dataset = None if file.dataset is None else file.read_dataset()
        model = replace(cls.from_file(file), dataset=dataset)
        card, schema = model.card, model.schema
        version = card.dataset_version if dataset is None else dataset.version
        if not card.id.startswith(f"{version}-") or card.dataset_version != version:
            raise DamagedModelError(
                f"The model file's id {format_value(card.id)} or dataset version "
                f"{format_value(card.dataset_version)} does not match its dataset, '{version}'."
            )
        if card.status != "ready":
            raise DamagedModelError(
                f"The model file's status is '{card.status}', expected 'ready'."
            )
        _check_columns(card, schema)
        if dataset is not None:
            _check_columns(schema, dataset.schema)
        memberships = model.predictor.predict_memberships(model.predictor.prototypes.values[:8])
        if not np.allclose(memberships.sum(axis=1), 1):
            raise DamagedModelError("The model file's memberships do not sum to 1.")
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_file, (self.to_file(),)


def build_missing_rows_error(version: str, parameter: str) -> InputError:
    return InputError(
        f"'{parameter}' requires the training table, but the model was saved without its "
        f"dataset '{version}'. Use a file that was written with 'include_rows'.",
        code=ErrorCode.ROWS_UNAVAILABLE,
        parameter=parameter,
    )


def decide_classes(memberships: Doubles, class_costs: Doubles) -> Indices:
    """Return the class with the least expected cost, for each row of `memberships`."""
    # Choosing a class avoids the expected cost of missing it, and incurs that of all others.
    decisions: Indices = (memberships * class_costs).argmax(axis=1)
    return decisions


def _check_columns(expected: ModelCard | Schema, actual: Schema) -> None:
    if diff_schemas(expected, actual):
        raise DamagedModelError("The model file's card, schema and training rows disagree.")
