"""Fitting in two steps, so that a model's id is known before the fit starts."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import orjson

from gapfield.core.errors import ErrorCode, InputError
from gapfield.core.inputs.mapping import InputMapping, TextColumns
from gapfield.core.json_model import parse_request
from gapfield.core.methods import DEFAULT_METHOD, METHODS
from gapfield.core.methods.protocol import MethodOptions
from gapfield.core.model.card import FeatureCard, ModelCard
from gapfield.core.model.drift import Baseline
from gapfield.core.model.fingerprints import Fingerprints
from gapfield.core.model.fitted_model import Model, Records
from gapfield.core.model.predictor import fit_predictor
from gapfield.core.options import TableRules
from gapfield.core.progress import ProgressCallback, ignore_progress
from gapfield.core.samples import Samples
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.leaks import detect_input_leaks
from gapfield.core.table.limits import Limits
from gapfield.core.table.names import format_value, format_values
from gapfield.core.table.raw_table import RawTable
from gapfield.core.table.schema import Schema
from gapfield.core.table.training import build_dataset, revise_dataset
from gapfield.core.validation import related_rows
from gapfield.core.validation.metrics import summarize_validation


@dataclass(frozen=True)
class FitJob:
    """A validated dataset, and the card of the model to be fitted to it."""

    card: ModelCard
    dataset: Dataset

    def run(self, progress: ProgressCallback = ignore_progress) -> Model:
        card, dataset = self.card, self.dataset
        options = parse_method_options(card.method, card.options).resolve_names(dataset.schema)
        schema, prepared = dataset.schema, related_rows.prepare_samples(dataset)
        inputs, samples, texts = fit_inputs(dataset, prepared.samples, card.method)
        predictor, held_out, importance = fit_predictor(
            samples, card.method, options, progress, inputs, texts
        )
        leaks = detect_input_leaks(
            schema, inputs.iter_leak_candidates(samples.values, texts), samples.labels
        )
        reported = {(notice.code, notice.field) for notice in card.warnings}
        leaks = [notice for notice in leaks if (notice.code, notice.field) not in reported]
        schema = schema.redact(prepared.samples, card.id)
        baseline = Baseline.from_dataset(prepared.dataset, inputs)
        features = [
            FeatureCard.from_feature(schema.features[index], prepared.dataset.values[:, index])
            for index in schema.posted_order
        ]
        if importance is not None:
            features = [
                feature.model_copy(update={"importance": float(importance[index])})
                for feature, index in zip(features, schema.posted_order, strict=True)
            ]
        held_out = prepared.apply_scoring_weights(held_out)
        results = {
            "status": "ready",
            "progress": None,
            "features": features,
            "parameters": dict(predictor.classifier.parameters),
            "validation": summarize_validation(
                held_out, card.classes, baseline.class_counts, prepared.split
            ),
            "warnings": [*card.warnings, *leaks, *prepared.notices],
        }
        card = card.model_copy(update=results)
        fingerprints = Fingerprints.fit(dataset, prepared.samples)
        return Model(card, schema, predictor, baseline, fingerprints, dataset)


def fit_inputs(
    dataset: Dataset, samples: Samples, method: str
) -> tuple[InputMapping, Samples, TextColumns]:
    """Fit the text models and plan the date inputs, on `samples` of the dataset."""
    # Only auto learns how much each input should count.
    return InputMapping.fit(dataset.schema, samples, dataset.texts, screen_dates=method != "auto")


def prepare_fit(
    records: Records,
    rules: TableRules,
    limits: Limits,
    *,
    name: str | None = None,
    method: str | None = None,
    options: Mapping[str, object] | None = None,
    like: Model | None = None,
    stored_dataset: Dataset | None = None,
    remove: Sequence[object] = (),
) -> FitJob:
    """Read and validate a training table.

    The new model inherits its columns, method and options from `like`. The records are appended
    to the stored dataset, after the rows whose keys are in `remove` have been deleted.
    """
    method = method or (like.card.method if like else DEFAULT_METHOD)
    inherited_options = like.card.options if like and like.card.method == method else {}
    merged_options = {**inherited_options, **(options or {})}
    parsed_options = parse_method_options(
        method, {key: value for key, value in merged_options.items() if value is not None}
    )
    dataset = _read_dataset(records, rules, limits, like, stored_dataset, remove)
    parsed_options.resolve_names(dataset.schema)  # to reject invalid names before the fit starts
    model_id = _compute_model_id(dataset, method, parsed_options)
    explicit_options = parsed_options.model_dump(exclude_unset=True)
    parent = like.card.id if like else stored_dataset.version if stored_dataset else None
    card = ModelCard.from_dataset(model_id, dataset, method, explicit_options)
    return FitJob(card.model_copy(update={"name": name, "parent": parent}), dataset)


def parse_method_options(method: str, options: Mapping[str, object]) -> MethodOptions:
    if method not in METHODS:
        raise InputError(
            f"Invalid parameter 'method': expected one of {format_values(METHODS)}, "
            f"got {format_value(method)}.",
            code=ErrorCode.INVALID_PARAMETER,
            parameter="method",
        )
    return parse_request(METHODS[method].options, options, prefix="options.")


def _read_dataset(
    records: Records,
    rules: TableRules,
    limits: Limits,
    like: Model | None,
    stored_dataset: Dataset | None,
    remove: Sequence[object],
) -> Dataset:
    if isinstance(records, list):
        records = RawTable.from_records(records, limits.training)
    if stored_dataset is not None:
        if like and _get_column_kinds(like.schema) != _get_column_kinds(stored_dataset.schema):
            raise InputError(
                f"The columns or kinds of dataset '{stored_dataset.version}' differ from those of "
                f"model '{like.card.id}'.",
                code=ErrorCode.SCHEMA_MISMATCH,
                parameter="dataset_version",
            )
        return revise_dataset(stored_dataset, records, remove, rules, limits)
    if remove:
        message = "The parameter 'remove' requires 'dataset_version'."
        raise InputError(message, code=ErrorCode.INVALID_PARAMETER, parameter="remove")
    if records is None:
        message = "The request has no table. Send 'records', a table file or a 'dataset_version'."
        raise InputError(message, parameter="records")
    return build_dataset(records, rules, limits, like.schema if like else None)


def _get_column_kinds(schema: Schema) -> tuple[str, dict[str, str]]:
    return schema.target, {feature.name: feature.kind for feature in schema.features}


def _compute_model_id(dataset: Dataset, method: str, options: MethodOptions) -> str:
    config = [
        method,
        METHODS[method].revision,
        options.model_dump_json(),
        dataset.schema.parse_settings,
    ]
    return f"{dataset.version}-{hashlib.sha256(orjson.dumps(config)).hexdigest()[:12]}"
