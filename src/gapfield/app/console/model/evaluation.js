// The form that scores a file of labelled records, overall and by subgroup.

import { createFractionBar } from "../components/charts.js";
import { createSearchableTable } from "../components/lists.js";
import { createErrorAlert, createWarningList } from "../components/messages.js";
import { createProgressIndicator } from "../components/task.js";
import { evaluateModel } from "../lib/api.js";
import { createForm, createSelect, h, labelControl, setChildren, setOptions } from "../lib/dom.js";
import { formatCount, formatInteger, formatPercent, formatScore } from "../lib/format.js";
import { coalesceRequests } from "../lib/http.js";

/** `getUpload()` returns the `file` and its read options, as `fields`. */
export function createEvaluationForm(card, getUpload) {
  const select = createSelect([]);
  const result = h("div.stack");
  const controls = h(
    "div.pair",
    labelControl("Accuracy by", select),
    h("button", "Check against the labels"),
  );
  const element = createForm("form.stack", evaluateFile, controls, result);
  element.hidden = true;
  let progress; // null once the file has changed, so that a late response is discarded

  const showResult = (content) => progress && setChildren(result, content);
  const requestEvaluation = coalesceRequests(
    (upload) => evaluateModel(card.id, ...upload),
    (evaluation) => showResult(renderEvaluation(evaluation)),
    (error) => showResult(createErrorAlert(error, evaluateFile)),
  );

  function evaluateFile() {
    const { file, fields } = getUpload();
    progress = createProgressIndicator("Checking");
    setChildren(result, progress.element);
    requestEvaluation([file, { ...fields, by: select.value }, progress.trackRequest]);
  }

  /** The form is shown only for a file that has the target. `featureNames` are those it has. */
  function showPreview(preview, featureNames) {
    progress = null;
    setChildren(result);
    const isTarget = (name) => normalizeName(name) === normalizeName(card.target);
    element.hidden = !preview?.keep.some(isTarget);
    if (element.hidden) return;
    const options = [...featureNames, ...preview.keep].map((name) => [name, name]);
    setOptions(select, [["", "The whole file"], ...options], select.value);
  }

  return { element, showPreview };
}

const normalizeName = (name) => name.normalize("NFKC").trim().toLowerCase();

function renderEvaluation({ rows, accuracy, roc_auc: rocAuc, subgroups, warnings }) {
  const summary = h(
    "p.neutral",
    { role: "status" },
    h("b", formatPercent(accuracy)),
    ` right on ${formatCount(rows, "labelled record")}`,
    rocAuc === undefined ? "." : `, with a ROC AUC of ${formatScore(rocAuc)}.`,
  );
  // The preview has already shown the other warnings.
  const overlapWarnings = warnings.filter(({ code }) => code === "training_rows");
  return [summary, createWarningList(overlapWarnings), subgroups && renderSubgroups(subgroups)];
}

function renderSubgroups(subgroups) {
  const items = subgroups.map((item) => ({ ...item, name: String(item.value ?? "(missing)") }));
  const renderCells = ({ rows, accuracy, low, high, roc_auc: rocAuc }) => [
    h("td", formatInteger(rows)),
    h("td", createFractionBar(accuracy)),
    h("td", `${formatPercent(low)} to ${formatPercent(high)}`),
    h("td", formatScore(rocAuc) ?? "–"),
  ];
  const headings = ["Subgroup", "Rows", "Accuracy", "95% interval", "ROC AUC"];
  return createSearchableTable(items, headings, renderCells, "subgroups");
}
