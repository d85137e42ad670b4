"""Predictions and explanations as one JSON object per record, with names and labels decoded."""

from collections.abc import Sequence
from itertools import compress
from typing import NotRequired, cast

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from gapfield.core.explanation import Contribution, Explanation, explain_query
from gapfield.core.explanation.ask_next import Panel
from gapfield.core.explanation.likely import Likely, summarize_completions
from gapfield.core.explanation.prices import Price, PriceEntries, parse_prices, resolve_panels
from gapfield.core.json_model import Label, Memberships, Record
from gapfield.core.model.fitted_model import PredictionBatch
from gapfield.core.model.source_finder import SourceRow
from gapfield.core.table.raw_table import to_list
from gapfield.core.table.schema import Schema

use_docstrings = with_config(ConfigDict(use_attribute_docstrings=True))


@use_docstrings
class Prediction(TypedDict):
    label: Label
    """The class with the largest membership, in the JSON type that it had in training."""
    memberships: Memberships
    observed: int
    """How many features were used."""
    plausible: NotRequired[list[Label]]
    """With `coverage`: the classes that cannot be ruled out."""
    decision: NotRequired[Label]
    """With `costs`: the class with the least expected cost."""
    novelty: NotRequired[float]
    """With `novelty`: the share of held-out training records that are more typical."""
    kept: NotRequired[Record]


@use_docstrings
class Term(TypedDict):
    term: str
    """A word of the record's own text."""
    log_odds: float
    """How far the word moves the log odds of `about`, in the model of this text alone."""


@use_docstrings
class Evidence(TypedDict):
    feature: str
    missing: NotRequired[bool]
    """The record has no value here, which can be evidence too."""
    log_odds: float
    """How far the field moves the log odds of `about` from those of typical training records."""
    effect: float
    """The same move, in the membership of `about`."""
    changes: Memberships
    terms: NotRequired[list[Term]]
    """For a text: the words that counted most, strongest first."""


@use_docstrings
class Question(TypedDict):
    feature: NotRequired[str]
    """With `prices`, only if exactly one of the entry's features is missing."""
    features: NotRequired[list[str]]
    """With `prices`: as the request names them."""
    price: NotRequired[float]
    gain: float
    """The bits that knowing the features is expected to bring."""
    value: NotRequired[float]
    """With `prices` and `costs`: the expected fall in the cost of the decision."""
    likely: NotRequired[Likely]
    """What `feature` probably holds. Predictions never use it."""


@use_docstrings
class Source(TypedDict):
    pull: float
    """The row's share of the pull on the record."""
    label: NotRequired[Label]
    record: Record


@use_docstrings
class ExplainedPrediction(Prediction):
    about: Label
    """The class that is explained."""
    base_log_odds: float
    """With each `log_odds` in the evidence, this adds up to the log odds of `about`."""
    evidence: list[Evidence]
    """Every feature, strongest first."""
    ask_next: list[Question]
    """The missing features, best first. With `prices` and `costs`, empty means decide now."""
    sources: NotRequired[list[Source]]
    """With `sources`: the training rows that pull hardest."""


def build_predictions(batch: PredictionBatch) -> list[Prediction]:
    labels, names = batch.model.schema.classes, batch.model.schema.class_names
    memberships, queries = batch.memberships, batch.queries
    # The lengths are equal by construction, and this runs for every record of every request.
    predictions: list[Prediction] = [
        {"label": labels[code], "memberships": dict(zip(names, row)), "observed": observed_count}  # noqa: B905
        for code, row, observed_count in zip(  # noqa: B905
            memberships.argmax(1).tolist(), memberships.tolist(), queries.observed.tolist()
        )
    ]
    if batch.plausible is not None:
        for prediction, mask in zip(predictions, batch.plausible.tolist(), strict=True):
            prediction["plausible"] = list(compress(labels, mask))
    if batch.decisions is not None:
        for prediction, code in zip(predictions, batch.decisions.tolist(), strict=True):
            prediction["decision"] = labels[code]
    if batch.novelty is not None:
        for prediction, novelty in zip(predictions, batch.novelty.tolist(), strict=True):
            prediction["novelty"] = novelty
    if queries.kept:
        rows = zip(*map(to_list, queries.kept.values()), strict=True)
        for prediction, cells in zip(predictions, rows, strict=True):
            prediction["kept"] = dict(zip(queries.kept, cells, strict=True))
    return predictions


def build_explanations(
    batch: PredictionBatch,
    with_sources: bool = False,
    about: Label | None = None,
    prices: PriceEntries | None = None,
) -> list[ExplainedPrediction]:
    """Explain the class `about`, or each record's label. `with_sources` adds training rows."""
    model, schema = batch.model, batch.model.schema
    class_codes = batch.memberships.argmax(axis=1)
    if about is not None:
        class_codes[:] = model.get_class_code(about, "about")
    entries = None if prices is None else parse_prices(prices)
    panels = None if entries is None else resolve_panels(entries, schema)
    results: list[ExplainedPrediction] = []
    for row, (prediction, code) in enumerate(
        zip(build_predictions(batch), class_codes.tolist(), strict=True)
    ):
        predictor, query = model.predictor.pin_query(batch.queries.values, batch.queries.texts, row)
        explanation = explain_query(predictor, query, code, panels, batch.class_costs)
        terms = _explain_texts(batch, row, code)
        result = {
            **prediction,
            "about": schema.classes[code],
            "base_log_odds": float(explanation.base_log_odds),
            "evidence": [
                _build_evidence(schema, contribution, code, terms)
                for contribution in explanation.evidence
            ],
            "ask_next": _build_questions(schema, explanation, entries, panels),
        }
        if with_sources:
            rows = model.source_finder.find_sources(predictor, query)
            result["sources"] = [*map(_build_source, rows)]
        results.append(cast(ExplainedPrediction, result))
    return results


def _build_questions(
    schema: Schema,
    explanation: Explanation,
    prices: Sequence[Price] | None,
    panels: Sequence[Panel] | None,
) -> list[Question]:
    if (completions := explanation.completions) is None:
        return []
    questions, missing_indices = [], set(completions.feature_indices.tolist())
    for key, gain in explanation.gains.items():
        indices = (
            missing_indices.intersection(panels[key].feature_indices.tolist()) if panels else {key}
        )
        question: Question = {"gain": gain}
        if prices:
            question = {
                "features": [*prices[key].features],
                "price": prices[key].price,
                "gain": gain,
            }
        if key in explanation.values:
            question["value"] = explanation.values[key]
        if len(indices) == 1:
            feature = schema.features[index := indices.pop()]
            question = {"feature": feature.name, **question}
            if likely := summarize_completions(completions, index, feature):
                question["likely"] = likely
        questions.append(question)
    return questions


def _explain_texts(batch: PredictionBatch, row: int, class_code: int) -> dict[int, list[Term]]:
    """Return the terms of each text that the record has, by the index of its feature."""
    queries, terms = batch.queries, {}
    for index, column in queries.texts.items():
        if (text := queries.strings.get(column.hashes[row])) is not None:
            words = batch.model.predictor.inputs.text_models[index].explain_text(text, class_code)
            terms[index] = [Term(term=word, log_odds=log_odds) for word, log_odds in words]
    return terms


def _build_evidence(
    schema: Schema, contribution: Contribution, class_code: int, terms: dict[int, list[Term]]
) -> Evidence:
    changes = contribution.membership_changes.tolist()
    evidence: Evidence = {
        "feature": schema.features[contribution.feature_index].name,
        "log_odds": float(contribution.log_odds),
        "effect": changes[class_code],
        "changes": dict(zip(schema.class_names, changes, strict=True)),
    }
    if contribution.is_missing:
        evidence["missing"] = True
    if contribution.feature_index in terms:
        evidence["terms"] = terms[contribution.feature_index]
    return evidence


def _build_source(row: SourceRow) -> Source:
    source: Source = {"pull": row.pull, "record": row.record}
    if row.label is not None:
        source["label"] = row.label
    return source
