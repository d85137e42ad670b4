"""The evaluation and drift reports of a model on a batch of records."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from gapfield.core.arrays import Bools, Doubles, Indices, Ints
from gapfield.core.errors import MAX_LISTED, InputError
from gapfield.core.inputs.mapping import take_texts
from gapfield.core.json_model import Cell, JsonModel, Label, Memberships
from gapfield.core.model import subgroups
from gapfield.core.model.drift import MISSING_BIN
from gapfield.core.model.fingerprints import Overlap
from gapfield.core.model.fitted_model import Model, Records, decide_classes
from gapfield.core.notices import Notice, WarningCode
from gapfield.core.options import Mechanism, QueryRules
from gapfield.core.samples import UNLABELED
from gapfield.core.table.binding import build_absence_notices
from gapfield.core.table.limits import Limits
from gapfield.core.table.queries import Queries
from gapfield.core.table.raw_table import RawTable, factorize_cells
from gapfield.core.table.read_report import ReadReport
from gapfield.core.validation import metrics
from gapfield.core.validation.metrics import (
    LevelScores,
    RankingScores,
    Scores,
    compute_ranking_scores,
    compute_scores,
)
from gapfield.core.validation.missingness import mask_cells

MIN_REDACTED_ROWS = 10
"""A redacted warning about fewer distinct rows would allow membership inference on one row."""


class Comparison(JsonModel):
    """This model beside another. Each difference is this model's score less the other's."""

    model_id: str
    rows: int
    """The number of labelled records that neither model learned from."""
    log_loss_difference: float
    """Negative where this model is better."""
    low: float
    high: float
    """With `low`, the paired 95% confidence interval of the difference in log loss."""
    accuracy_difference: float


class Subgroup(RankingScores, Scores):
    """The scores of the labelled records that have one value in the column `by`."""

    value: Cell
    """A month such as `2024-03` for a column of dates. Null for the records without a value."""
    rows: int
    low: float
    high: float
    """With `low`, the 95% confidence interval of the accuracy."""
    mean_cost: float | None = None
    flagged: float | None = None

    # A return annotation would replace the fields in the OpenAPI document.
    @model_serializer(mode="wrap")
    def _keep_null_value(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        return {"value": self.value, "rows": self.rows, **serialize(self)}


class Evaluation(RankingScores, Scores):
    model_id: str
    rows: int
    """The number of records that had a label, and so were scored."""
    classes: list[Label]
    confusion_matrix: list[list[int]]
    """A row for each true class and a column for each predicted one, in the order of `classes`."""
    mean_cost: float | None = None
    """With `costs`: the mean cost of a decision."""
    flagged: float | None = None
    """With `costs`: the share of decisions for any class but the commonest in training."""
    curve: list[LevelScores]
    """The scores at each of the request's `levels`."""
    comparison: Comparison | None = None
    subgroups: list[Subgroup] | None = None
    """With `by`, in ascending order of `value`."""
    warnings: list[Notice]


class FeatureDrift(JsonModel):
    name: str
    missing_share: float
    training_missing_share: float
    shift: float
    """The largest change in the share of a range, a category or the gaps, from 0 to 1."""


class DriftReport(JsonModel):
    model_id: str
    rows: int
    features: list[FeatureDrift]
    drifted: list[str]
    """The features that differ beyond chance and by enough to matter, most important first."""
    class_shares: Memberships
    """The mean membership of each class in these records."""
    training_class_shares: Memberships
    warnings: list[Notice]


class _ScoredRecords(NamedTuple):
    """Labeled records, bound to one model and scored by it."""

    queries: Queries
    labels: Ints
    memberships: Doubles
    overlap: Overlap


def evaluate_model(
    model: Model,
    records: Records,
    rules: QueryRules,
    limits: Limits,
    *,
    levels: Iterable[float] = (),
    mechanism: Mechanism = "mcar",
    costs: Mapping[str, float] | None = None,
    against: Model | None = None,
    by: str | None = None,
    redact_rows: bool = False,
) -> Evaluation:
    """Score `model`, and compare it with `against`. Redacted warnings identify no training row."""
    class_costs = model.parse_costs(costs) if costs is not None else None
    if redact_rows:
        model = replace(model, fingerprints=model.fingerprints.drop_indexes())
    needs_columns = against or by is not None or model.schema.key or model.schema.time
    if needs_columns and isinstance(records, list):
        records = RawTable.from_records(records, limits.queries)
    groups = None
    if by is not None and isinstance(records, RawTable):
        groups = subgroups.encode_subgroups(records, by, model.schema, ReadReport(rules.bad_values))
        if not any(item.binder.names.find_name(by) for item in (model, against) if item):
            kept = records.columns.keys() - subgroups.find_variants(records, by)
            records = records.rename_columns(
                {name: name for name in records.columns if name in kept}
            )
    scored = _score_records(model, records, rules, limits, against)
    queries = scored.queries
    weights = np.ones(len(queries)) if queries.weights is None else queries.weights
    labeled_mask = (scored.labels != UNLABELED) & (weights > 0)
    if not labeled_mask.any():
        raise InputError(f"No record has a known class in '{model.schema.target}' to score.")
    comparison, notices = None, [*queries.notices]
    if against and isinstance(records, RawTable):
        other = _score_records(against, records, rules, limits, model)
        training_mask = scored.overlap.mask | other.overlap.mask
        test_mask = labeled_mask & (other.labels != UNLABELED) & ~training_mask
        notices += [
            replace(notice, message=f"For the model in 'against': {notice.message}")
            for notice in build_absence_notices(against.schema, records.columns)
            if notice not in notices
        ]
        subjects = _encode_subjects(model, records)
        comparison = _compare_models(scored, other, test_mask, weights, subjects, against.card.id)

    memberships, labels = scored.memberships[labeled_mask], scored.labels[labeled_mask]
    weights, subgroup_scores = weights[labeled_mask], None
    if groups and isinstance(records, RawTable):
        subjects = _encode_subjects(model, records)[labeled_mask]
        groups = groups._replace(codes=groups.codes[labeled_mask])
        subgroup_scores = _score_subgroups(
            model, groups, memberships, labels, weights, subjects, class_costs
        )
    curve = []
    for level in sorted(levels):
        # With a fixed seed, each level masks a superset of the cells of the lower levels.
        values = mask_cells(
            queries.values[labeled_mask],
            level,
            np.random.default_rng(0),
            model.schema.space,
            mechanism,
        )
        scores = compute_scores(
            model.predictor.predict_memberships(values, take_texts(queries.texts, labeled_mask)),
            labels,
            weights,
        )
        curve.append(LevelScores(level=level, **vars(scores)))
    return Evaluation(
        **_compute_score_fields(model, memberships, labels, weights, class_costs),
        model_id=model.card.id,
        classes=model.card.classes,
        confusion_matrix=metrics.compute_confusion_matrix(memberships, labels).tolist(),
        curve=curve,
        comparison=comparison,
        subgroups=subgroup_scores,
        warnings=[*notices, *_build_training_row_notices(scored, redact_rows)],
    )


def _compute_score_fields(
    model: Model, memberships: Doubles, labels: Ints, weights: Doubles, class_costs: Doubles | None
) -> dict[str, Any]:
    """Return the fields that an evaluation and a subgroup share."""
    classes, class_counts = model.card.classes, model.baseline.class_counts
    fields = {
        **vars(compute_scores(memberships, labels, weights)),
        **vars(compute_ranking_scores(memberships, labels, weights, classes, class_counts)),
        "rows": len(labels),
    }
    if class_costs is not None:
        decisions = decide_classes(memberships, class_costs)
        row_costs = (decisions != labels) * class_costs[labels]
        fields["mean_cost"] = np.average(row_costs, weights=weights)
        fields["flagged"] = np.average(decisions != class_counts.argmax(), weights=weights)
    return fields


def _score_subgroups(
    model: Model,
    groups: subgroups.Subgroups,
    memberships: Doubles,
    labels: Ints,
    weights: Doubles,
    subjects: Indices,
    class_costs: Doubles | None,
) -> list[Subgroup]:
    order, counts = np.argsort(groups.codes, kind="stable"), np.bincount(groups.codes)
    correct_mask, results = memberships.argmax(axis=1) == labels, []
    for value, rows in zip(groups.values, np.split(order, counts.cumsum()[:-1]), strict=False):
        if len(rows):
            low, high = subgroups.compute_accuracy_interval(
                correct_mask[rows], weights[rows], subjects[rows]
            )
            fields = _compute_score_fields(
                model, memberships[rows], labels[rows], weights[rows], class_costs
            )
            results.append(Subgroup(value=value, low=low, high=high, **fields))
    return results


def build_drift_report(model: Model, batches: Iterable[Queries]) -> DriftReport:
    schema, baseline = model.schema, model.baseline
    histograms, membership_sums = np.zeros_like(baseline.counts), np.zeros(len(schema.classes))
    row_count = 0
    notices: dict[tuple[str, str | None], Notice] = {}
    for queries in batches:
        row_count += len(queries)
        histograms += model.compute_histograms(queries)
        membership_sums += model.predict_memberships(queries).sum(axis=0)
        notices = {(notice.code, notice.field): notice for notice in queries.notices} | notices
    if not row_count:
        raise InputError("A drift report requires at least 1 record, got 0.", parameter="records")
    shifts = baseline.compute_shifts(histograms)
    features = [
        FeatureDrift(
            name=feature.name,
            missing_share=histograms[index, MISSING_BIN] / row_count,
            training_missing_share=feature.missing_share,
            shift=shifts[index],
        )
        for index, feature in zip(schema.posted_order, schema.posted_features, strict=True)
        if feature.is_monitored
    ]
    class_shares = (membership_sums / row_count).tolist()
    training_shares = (baseline.class_counts / baseline.class_counts.sum()).tolist()
    return DriftReport(
        model_id=model.card.id,
        rows=row_count,
        features=features,
        drifted=model.find_drifted_features(histograms),
        class_shares=dict(zip(schema.class_names, class_shares, strict=True)),
        training_class_shares=dict(zip(schema.class_names, training_shares, strict=True)),
        warnings=list(notices.values()),
    )


def _score_records(
    model: Model, records: Records, rules: QueryRules, limits: Limits, other_model: Model | None
) -> _ScoredRecords:
    if other_model and isinstance(records, RawTable):
        # A column that only the other model has is dropped, so that it is not an unknown field.
        names, other_names = model.binder.names, other_model.binder.names
        kept = [
            name
            for name in records.columns
            if names.find_name(name) or not other_names.find_name(name)
        ]
        records = records.rename_columns({name: name for name in kept})
    queries = model.bind_queries(records, replace(rules, labelled=True), limits)
    assert queries.labels is not None
    keys, times = (_read_role(model, records, role) for role in ("key", "time"))
    overlap = model.fingerprints.find_overlap(queries.hashed_values, queries.labels, keys, times)
    return _ScoredRecords(queries, queries.labels, model.predict_memberships(queries), overlap)


def _read_role(model: Model, records: Records, role: str) -> Doubles | None:
    """Return `None` if the model has no column with `role`, and NaNs if the records lack it."""
    if (name := getattr(model.schema, role)) is None or not isinstance(records, RawTable):
        return None
    return model.binder.read_metadata(records, name, role)


def _build_training_row_notices(scored: _ScoredRecords, redact_rows: bool) -> list[Notice]:
    indices = np.flatnonzero(scored.overlap.mask)
    if not len(indices):
        return []
    count, rows = f"about {scored.overlap.row_count:,}", None
    if scored.overlap.is_exact:
        count, rows = f"{len(indices):,}", tuple(indices[:MAX_LISTED].tolist())
    if redact_rows:
        distinct_rows = np.unique(np.nan_to_num(scored.queries.hashed_values[indices]), axis=0)
        if len(distinct_rows) < MIN_REDACTED_ROWS:
            return []
    message = (
        f"The model was trained on {'some' if redact_rows else count} of these records, so the "
        "scores are optimistically biased. Evaluate on new rows."
    )
    return [Notice(WarningCode.TRAINING_ROWS, message, rows=None if redact_rows else rows)]


def _encode_subjects(model: Model, table: RawTable) -> Indices:
    """Return a code for each row's subject. A row without a subject id gets a unique code."""
    split = model.card.validation and model.card.validation.split
    row_indices = np.arange(len(table))
    for name, cells in table.columns.items():
        if split and split.by == "group" and model.binder.names.find_name(name) == split.column:
            ids, codes, _ = factorize_cells(cells)
            id_mask = np.array([value is not None and value != "" for value in ids])[codes]
            return np.where(id_mask, codes, len(ids) + row_indices)
    return row_indices


def _compare_models(
    scored: _ScoredRecords,
    other: _ScoredRecords,
    test_mask: Bools,
    weights: Doubles,
    subjects: Indices,
    other_model_id: str,
) -> Comparison:
    if test_mask.sum() < 2:
        raise InputError(
            "A comparison requires at least 2 labeled records that neither model learned from, "
            f"got {test_mask.sum()}. Send newer rows.",
            parameter="against",
        )
    weights = weights[test_mask] / weights[test_mask].sum()
    results = scored.memberships[test_mask], scored.labels[test_mask]
    other_results = other.memberships[test_mask], other.labels[test_mask]
    differences = metrics.compute_row_log_losses(*results) - metrics.compute_row_log_losses(
        *other_results
    )
    mean_difference = weights @ differences
    _, subjects = np.unique(subjects[test_mask], return_inverse=True)
    residuals = weights * (differences - mean_difference)
    if subjects.any():  # The rows of one subject are not independent.
        residuals = np.bincount(subjects, residuals).astype(float)
    margin = _compute_margin_of_error(residuals)
    accuracy = metrics.compute_accuracy(*results, weights)
    return Comparison(
        model_id=other_model_id,
        rows=len(weights),
        log_loss_difference=mean_difference,
        low=mean_difference - margin,
        high=mean_difference + margin,
        accuracy_difference=accuracy - metrics.compute_accuracy(*other_results, weights),
    )


def _compute_margin_of_error(residuals: Doubles) -> float:
    """Return the half-width of Student's 95% interval for a sum of independent terms."""
    degrees_of_freedom = len(residuals) - 1
    t_quantile = np.polyval([5.55, 2.82, 2.372, 1.96], 1 / degrees_of_freedom)  # Within 2%.
    return float(t_quantile * np.sqrt(residuals @ residuals * len(residuals) / degrees_of_freedom))
