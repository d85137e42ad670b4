// A record form, with a prediction and an explanation that update on every input.

import { createErrorAlert, createWarningList, showToast } from "../components/messages.js";
import { explainRecords, getModelPath, predictRecords } from "../lib/api.js";
import { createButton, createPanel, createSelect, h, setChildren } from "../lib/dom.js";
import { formatPercent } from "../lib/format.js";
import { coalesceRequests, formatCurlCommand } from "../lib/http.js";
import { session } from "../lib/session.js";
import { createAskNextView, createEvidenceView, getSuggestedFeature } from "./explanation.js";
import { createPredictionView } from "./prediction.js";
import { createRecordForm } from "./record-form.js";

const COVERAGE_OPTIONS = [0.8, 0.9, 0.95, 0.99].map((value) => [value, formatPercent(value)]);

/** `reference` is the model id or alias in the page's URL. The curl command uses it too. */
export function createLivePrediction({ card, reference, getDecision, checkAlias }) {
  const inputValues = session.loadRecord(reference);
  const form = createRecordForm(card.features, inputValues, updatePrediction);
  const predictionView = createPredictionView(card);
  const { summary, stickySummary, plausibleClasses, getClassColor } = predictionView;
  const askNextView = createAskNextView(form.focusField);
  const evidenceView = createEvidenceView(card.classes, getClassColor, updatePrediction);
  const coverageSelect = createSelect(COVERAGE_OPTIONS, 0.9, {
    "aria-label": "Coverage",
    onchange: updatePrediction,
  });
  const coverageControl = h("label.row.muted", "Plausible at", coverageSelect);
  const result = h(
    "div.stack",
    predictionView.element,
    h("div.row", coverageControl, plausibleClasses),
  );
  const [messages, stickyMessage, explanationError] = [h("div"), h("small"), h("div")];
  const stickyHeader = h(
    "div.sticky-header",
    { "aria-hidden": true },
    stickySummary,
    stickyMessage,
  );
  const liveRegion = h("p.visually-hidden", { role: "status" });
  const command = h("pre", { tabindex: 0, role: "group", "aria-label": "curl command" });
  let hasPredictionError;

  const addAliasCheck = (send) => async (body) => {
    const [response] = await Promise.all([send(card.id, body), checkAlias()]);
    return response;
  };
  // Explaining a wide record is much slower than predicting it, so the requests are independent.
  const requestPrediction = coalesceRequests(
    addAliasCheck(predictRecords),
    showPrediction,
    showPredictionError,
  );
  const requestExplanation = coalesceRequests(
    addAliasCheck(explainRecords),
    showExplanation,
    showExplanationError,
  );

  function updatePrediction() {
    session.saveRecord(reference, inputValues);
    const records = [form.getRecord()];
    const coverage = Number(coverageSelect.value);
    const body = { records, coverage, novelty: true, costs: getDecision()?.costs };
    command.textContent = formatCurlCommand(`${getModelPath(reference)}/predict`, body);
    for (const element of [result, stickySummary, askNextView.element, evidenceView.element]) {
      element.ariaBusy = true;
    }
    hasPredictionError = false;
    requestPrediction(body);
    requestExplanation({ records, about: evidenceView.getSelectedClass() });
  }

  function showPrediction({ predictions: [prediction], warnings }) {
    predictionView.showPrediction(prediction, getDecision()?.threshold);
    const fieldWarnings = warnings
      .filter(({ code }) => code !== "nothing_observed")
      .map(({ code, field, message }) => ({
        code,
        field,
        message: message.replace(" in 1 record", ""),
      }));
    form.showMessages(fieldWarnings, false);
    showMessages(createWarningList(fieldWarnings));
    result.ariaBusy = stickySummary.ariaBusy = false;
    liveRegion.textContent = summary.textContent;
  }

  function showPredictionError(error) {
    const { errors: cellErrors = [] } = error;
    const message = cellErrors.map((cell) => `${cell.field}: ${cell.message}.`).join(" ");
    form.showMessages(cellErrors, true);
    showMessages(createErrorAlert(message ? { message } : error, updatePrediction));
    hasPredictionError = true;
    setChildren(explanationError); // it would duplicate this error
  }

  function showMessages(content) {
    setChildren(messages, content);
    setChildren(stickyMessage, messages.querySelector("p, li")?.textContent);
  }

  function showExplanation({ predictions: [explanation] }) {
    askNextView.showExplanation(explanation);
    evidenceView.showExplanation(explanation);
    form.suggestField(getSuggestedFeature(explanation));
    setChildren(explanationError);
    askNextView.element.ariaBusy = evidenceView.element.ariaBusy = false;
  }

  function showExplanationError(error) {
    if (!hasPredictionError && !error.errors?.length) {
      setChildren(explanationError, createErrorAlert(error, updatePrediction));
    }
  }

  updatePrediction();
  const clearButton = h("p", createButton("Clear all", form.clearFields, ".small"));
  const element = h(
    "div.live-prediction",
    createPanel(
      "Try a record",
      "Leave blank what you do not know.",
      stickyHeader,
      form.element,
      clearButton,
    ),
    createPanel("Answer", null, messages, result, liveRegion),
    h(
      "div.explanation",
      createPanel("Ask next", null, explanationError, askNextView.element),
      createPanel("Evidence", null, evidenceView.element),
    ),
  );
  const copyButton = h(
    "p",
    createButton("Copy as curl", () => copyCommand(command)),
  );
  const curlPanel = createPanel("Call it", "The record above, as a request.", command, copyButton);
  return { element, curlPanel, updatePrediction };
}

/** The Clipboard API is available only on HTTPS and loopback origins. */
async function copyCommand(element) {
  try {
    await navigator.clipboard.writeText(element.textContent);
    showToast("Copied.");
  } catch {
    getSelection().selectAllChildren(element);
    showToast("The command is selected: copy it from there.");
  }
}
