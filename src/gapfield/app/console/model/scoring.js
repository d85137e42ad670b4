// The panel that scores a file, downloads the result, and reports drift from the training table.

import { createTrack } from "../components/charts.js";
import { downloadBlob } from "../components/files.js";
import { createSearchableList, createSearchableTable } from "../components/lists.js";
import { createErrorAlert, showToast } from "../components/messages.js";
import { createQueryFileInput } from "../components/preview.js";
import { createProgressIndicator, createTaskRunner } from "../components/task.js";
import { measureDrift, scoreFile } from "../lib/api.js";
import {
  bindControl,
  createCheckbox,
  createDisclosure,
  createForm,
  createPanel,
  createSelect,
  h,
  labelCheckbox,
  labelControl,
  renderName,
  renderNames,
  setChildren,
} from "../lib/dom.js";
import { formatCount, formatPercent } from "../lib/format.js";
import { loadFormState, saveFormState } from "../lib/navigation.js";
import { createEvaluationForm } from "./evaluation.js";

const MEDIA_TYPES = {
  csv: "text/csv",
  parquet: "application/vnd.apache.parquet",
  json: "application/json",
};
const FORMAT_OPTIONS = Object.entries({ csv: "CSV", parquet: "Parquet", json: "JSON" });

export function createScoringPanel({ card, getDecision, checkAlias }) {
  const defaults = { keepColumns: true, keptFeatures: new Set(), format: "csv" };
  const state = { ...defaults, ...loadFormState("scoring") };
  const [keepLabel, result] = [h("span"), h("div.stack")];
  const keepControl = labelCheckbox(keepLabel, bindControl(createCheckbox(), state, "keepColumns"));
  const featureList = createFeatureCheckboxes(state.keptFeatures);
  const formatSelect = bindControl(createSelect(FORMAT_OPTIONS), state, "format");
  const submitButton = h("button.primary", "Score and download");
  const runner = createTaskRunner();
  // A preview may arrive after the user has navigated to another history entry.
  const saveState = () => form.isConnected && saveFormState("scoring", state);
  const form = createForm(
    "form.stack",
    () => runner.runTask("Scoring", downloadScores),
    keepControl,
    createDisclosure("Copy features too", state.keptFeatures.size, featureList.element),
    h("div.pair", labelControl("Result as", formatSelect), submitButton),
  );
  form.hidden = true;
  form.onchange = saveState;
  const evaluationForm = createEvaluationForm(card, () => ({
    file: state.file,
    fields: fileInput.getFields(),
  }));
  let currentPreview, driftPreview;

  function showPreview(preview) {
    currentPreview = preview;
    form.hidden = false;
    submitButton.disabled = !preview;
    keepControl.hidden = !preview?.keep.length;
    if (preview) setChildren(keepLabel, "Copy ", renderNames(preview.keep), " into the result");
    const featureNames = preview ? getFeatureColumns(card, preview) : [];
    featureList.setItems(featureNames.map((name) => ({ name })));
    featureList.pinItems(state.keptFeatures);
    evaluationForm.showPreview(preview, featureNames);
    runner.clearError();
    setChildren(result);
    saveState();
  }

  async function downloadScores(onRequest) {
    const { file, format, keepColumns } = state;
    const [preview, readOptions] = [currentPreview, fileInput.getFields()];
    const keptFeatures = getFeatureColumns(card, preview).filter((name) =>
      state.keptFeatures.has(name),
    );
    const fields = {
      ...readOptions,
      keep: [...(keepColumns ? preview.keep : []), ...keptFeatures],
      costs: getDecision()?.costs,
    };
    await checkAlias();
    const { response } = await scoreFile(card.id, file, fields, onRequest, MEDIA_TYPES[format]);
    const fileName = `${file.name.replace(/\.\w+(\.gz)?$/, "")}-scored.${format}`;
    downloadBlob(response, fileName);
    showToast(`Scored ${formatCount(preview.rows, "record")} into ${fileName}.`);
    if (preview === currentPreview && preview !== driftPreview) loadDrift();
  }

  /** This runs outside the scoring task, so that it can neither block nor fail a download. */
  async function loadDrift() {
    const preview = (driftPreview = currentPreview);
    const progress = createProgressIndicator("Checking for drift");
    setChildren(result, progress.element);
    const upload = [state.file, fileInput.getFields(), progress.trackRequest];
    const content = await measureDrift(card.id, ...upload).then(renderDrift, (error) => [
      h("p.muted", "The file was scored, but the check for drift failed."),
      createErrorAlert(error, loadDrift),
    ]);
    if (preview === currentPreview) setChildren(result, content);
  }

  const prompt = "Drop records here, or choose a file";
  const fileInput = createQueryFileInput(card.id, prompt, state, showPreview);
  const subtitle = "Each row comes back with its label and memberships.";
  const children = [fileInput.element, form, runner.element, result, evaluationForm.element];
  return createPanel("Score a file", subtitle, children);
}

/** The checkboxes update `selectedNames` in place. */
function createFeatureCheckboxes(selectedNames) {
  function renderItem({ name }) {
    const checkbox = createCheckbox();
    checkbox.checked = selectedNames.has(name);
    checkbox.oninput = () => {
      if (checkbox.checked) selectedNames.add(name);
      else selectedNames.delete(name);
    };
    return labelCheckbox(renderName(name), checkbox);
  }
  return createSearchableList({ renderItem, body: h("div"), pluralName: "features to copy" });
}

/** Return the names of the file's columns that features read, except the ids in `keep`. */
function getFeatureColumns({ features }, { absent }) {
  const names = features.filter((item) => !item.identifier).map((item) => item.field ?? item.name);
  const absentNames = new Set(absent);
  return [...new Set(names)].filter((name) => !absentNames.has(name));
}

function renderDrift({ rows, features, drifted, class_shares, training_class_shares }) {
  const renderChange = (before, after) =>
    h("td.share", `${formatPercent(before)} → ${formatPercent(after)}`);
  const getRank = ({ name, shift }) =>
    drifted.includes(name) ? drifted.indexOf(name) : drifted.length + 1 - shift;
  const renderFeatureCells = ({ name, shift, missing_share, training_missing_share }) => [
    h(
      "td",
      h(
        "span.share",
        createTrack(shift, drifted.includes(name) ? ".drifted" : ""),
        shift.toFixed(2),
      ),
    ),
    renderChange(training_missing_share, missing_share),
  ];
  const classes = Object.keys(class_shares).map((name) => ({ name }));
  const renderClassCells = ({ name }) =>
    renderChange(training_class_shares[name], class_shares[name]);
  const summary = drifted.length
    ? h(
        "p.warning",
        "Drift: these records differ from the training table in ",
        renderNames(drifted),
        ".",
      )
    : h("p.muted", `No drift shows in these ${formatCount(rows, "record")}.`);
  return [
    h("div", { role: "status" }, summary),
    createDisclosure(
      "From the training table to this file",
      drifted.length,
      createSearchableTable(
        features.toSorted((a, b) => getRank(a) - getRank(b)),
        ["Feature", "Shift, 0 to 1", "Missing"],
        renderFeatureCells,
        "features",
      ),
      createSearchableTable(classes, ["Class", "Share"], renderClassCells, "classes"),
    ),
  ];
}
