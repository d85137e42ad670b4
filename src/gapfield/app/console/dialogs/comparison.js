// Compares an alias's current model with its next model.

import { createErrorAlert } from "../components/messages.js";
import { createQueryFileInput } from "../components/preview.js";
import { createProgressIndicator } from "../components/task.js";
import { evaluateModel, previewRecords } from "../lib/api.js";
import { createTableHead, h, renderName, renderNames, setChildren } from "../lib/dom.js";
import { formatCount, formatInteger, formatSigned, getModelName } from "../lib/format.js";
import { coalesceRequests } from "../lib/http.js";
import { formatMainScores } from "../model/card.js";

const SPLIT_LABELS = {
  rows: "random rows",
  similar_rows: "similar rows",
  group: "subject",
  time: "time",
};

/** `fileState` holds the evaluation file and its read options. */
export function createComparison(currentCard, nextCard, fileState) {
  const result = h("div");
  let nextPreview, progress;

  const requestEvaluation = coalesceRequests(fetchResult, showResult, (error) =>
    showResult(createErrorAlert(error, compareModels)),
  );

  /** A feature that the file lacks for one model only would bias the comparison against it. */
  async function fetchResult({ file, fields, nextAbsent }) {
    const { absent } = await previewRecords(currentCard.id, file, fields, progress.trackRequest);
    const names = [...absent, ...nextAbsent].filter(
      (name) => absent.includes(name) !== nextAbsent.includes(name),
    );
    if (names.length) return renderAbsentFeatures(names);
    const request = { ...fields, against: currentCard.id };
    const { comparison } = await evaluateModel(nextCard.id, file, request, progress.trackRequest);
    return renderComparisonResult(comparison);
  }

  function showResult(content) {
    if (nextPreview) setChildren(result, content).scrollIntoView({ block: "nearest" });
  }

  function compareModels() {
    progress = createProgressIndicator("Comparing");
    setChildren(result, progress.element);
    const fields = fileInput.getFields();
    requestEvaluation({ file: fileState.file, fields, nextAbsent: nextPreview.absent });
  }

  const prompt = "Compare them on a file of labelled records";
  const fileInput = createQueryFileInput(nextCard.id, prompt, fileState, (preview) => {
    nextPreview = preview;
    if (preview) compareModels();
    else setChildren(result);
  });
  const hint = "Each card was scored on its own rows. New rows give a fairer comparison.";
  return [createCardTable(currentCard, nextCard), h("small", hint), fileInput.element, result];
}

function createCardTable(...cards) {
  const [currentValues, nextValues] = cards.map((card) => ({
    Name: renderName(getModelName(card)),
    ...formatMainScores(card),
    "Log loss": card.validation?.log_loss.toFixed(3),
    "Split by": card.validation && SPLIT_LABELS[card.validation.split?.by ?? "rows"],
    Rows: formatInteger(card.rows),
  }));
  const renderRow = (name) =>
    (currentValues[name] || nextValues[name]) &&
    h(
      "tr",
      h("th.muted", { scope: "row" }, name),
      h("td", currentValues[name] ?? "–"),
      h("td", nextValues[name] ?? "–"),
    );
  const head = createTableHead(h("span.visually-hidden", "Figure"), "Now", "After the move");
  return h("table.compact", head, h("tbody", Object.keys(currentValues).map(renderRow)));
}

const renderAbsentFeatures = (names) =>
  h(
    "p.warning",
    { role: "status" },
    h("b", "This file cannot compare the models."),
    [" It lacks ", renderNames(names), ", which only one of them uses. "],
    "Add the columns, with blank cells if callers will not send them.",
  );

function renderComparisonResult({ rows, low, high, log_loss_difference, accuracy_difference }) {
  const [className, summary] =
    high < 0
      ? ["success", "The move gives better answers."]
      : low > 0
        ? ["warning", "The move gives worse answers."]
        : ["neutral", "Neither model is clearly better."];
  const details =
    `On ${formatCount(rows, "record")} that neither learned from, accuracy changes by ` +
    `${formatSigned(100 * accuracy_difference, 1)} points and log loss, where less is better, ` +
    `by ${formatSigned(log_loss_difference, 3)} ` +
    `(95% interval ${formatSigned(low, 3)} to ${formatSigned(high, 3)}).`;
  return h(`p.${className}`, { role: "status" }, h("b", summary), " ", details);
}
