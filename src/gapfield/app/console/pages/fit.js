// The home page: uploads a table, previews it and starts a fit.

import { createColumnEditor } from "../components/column-editor.js";
import { createFieldPlot } from "../components/field-plot.js";
import { createDropZone } from "../components/files.js";
import { createWarningList, showToast } from "../components/messages.js";
import { createFilePreview } from "../components/preview.js";
import { createTaskRunner } from "../components/task.js";
import { showUploadedModel } from "../dialogs/models.js";
import { fetchExampleFile, fitModel, previewTable } from "../lib/api.js";
import {
  bindControl,
  createButton,
  createDisclosure,
  createForm,
  createPanel,
  createSelect,
  h,
  labelControl,
  setAttributes,
  setChildren,
} from "../lib/dom.js";
import { loadFormState, refreshPage, saveFormState } from "../lib/navigation.js";

const METHOD_OPTIONS = [
  ["auto", "auto (recommended)"],
  ["efc", "efc: electrostatic field"],
  ["gfc", "gfc: gravity field"],
  ["fwpd", "fwpd: nearest neighbours"],
];
const SPLIT_OPTIONS = [
  ["", "Detect"],
  ["rows", "At random"],
];

export function createFitPage(signal) {
  const state = loadFormState("fit");
  const startFit = async (...upload) => showUploadedModel(await fitModel(...upload), signal);
  const form = createFitForm(state, startFit);
  const openFile = (file) => {
    page.classList.add("has-file");
    form.openFile(file);
  };
  const runner = createTaskRunner();
  const fitExample = () =>
    runner.runTask("Fitting the example", async (onRequest) => {
      await startFit(await fetchExampleFile(), { target: "condition" }, onRequest);
    });
  const introduction = h(
    "div.stack",
    h("h1", "Classify records ", h("span.highlight", "with gaps")),
    h(
      "p.lead",
      "Fit a table as it is, blanks and all. Then see how sure each answer is, and which missing field is worth fetching next.",
    ),
    createDropZone("Drop a table here, or choose a file", openFile, state.file),
    h(
      "p.row.example",
      h("span.muted", "No file at hand?"),
      createButton("Try 400 pump inspections", fitExample),
    ),
    h("div.example", runner.element),
  );
  const page = h("div.stack", h("div.hero", introduction, createHeroImage()), form.element);
  if (state.file) openFile(state.file);
  return page;
}

function createHeroImage() {
  const isMasked = (x, y) => Math.sin(x / 31 + y / 47) * Math.cos(y / 29 - x / 83) > 0.6;
  const plot = createFieldPlot(468, 396, isMasked);
  plot.drawClasses(
    [0.5, 0.2, 0.3].map((membership, index) => ({ membership, color: `var(--class-${index})` })),
  );
  return plot.element;
}

/** The controls are bound to `state`, which persists across previews, files and Back. */
function createFitForm(state, startFit) {
  const columnEditor = createColumnEditor(state);
  const filePreview = createFilePreview(state, {
    fetchPreview: previewTable,
    getExtraFields: () => ({
      ...columnEditor.getFields(),
      split: state.split,
      missing_values: parseList(state.missingValues),
    }),
    onPreview: showPreview,
  });
  const createInput = (name, attributes) => bindControl(h("input", attributes), state, name);
  const nameInput = createInput("name", { autocomplete: "off" });
  const submitButton = h("button.primary", "Fit the model");
  const warnings = h("div");
  const previewBody = h(
    "div.stack",
    { hidden: true },
    columnEditor.warnings,
    warnings,
    columnEditor.table,
  );
  const runner = createTaskRunner();
  const saveState = () => saveFormState("fit", state);
  let previewSource; // the file, sheet and header option of the displayed columns

  function showPreview(preview) {
    submitButton.disabled = previewBody.hidden = !preview;
    if (!preview || !element.isConnected) return;
    const { file, sheet, header } = state;
    const isSameTable = previewSource?.file === file && previewSource.sheet === sheet;
    columnEditor.showPreview(preview, isSameTable && previewSource.header !== header);
    if (!previewSource) element.querySelector("select").focus({ preventScroll: true });
    previewSource = { file, sheet, header };
    setChildren(warnings, createWarningList(preview.warnings));
    saveState();
    filePreview.updatePreview(); // the column editor may have just selected a default target
  }

  function handleChange({ target }) {
    if (target.type === "file") return;
    if (previewSource?.sheet !== state.sheet || previewSource?.header !== state.header) {
      submitButton.disabled = true;
    }
    saveState();
    filePreview.updatePreview();
  }

  function openFile(file) {
    // Without a header, a column's name is its index, which means nothing in another file.
    if (state.header === "false" && state.fileName !== file.name && state.target !== undefined) {
      columnEditor.clearSettings();
      showToast("The last file had no header, so its column choices are cleared.");
    }
    state.fileName = file.name; // unlike `file`, it persists after a reload
    submitButton.disabled = true;
    nameInput.placeholder = file.name;
    runner.clearError();
    filePreview.openFile(file);
    saveState();
  }

  function submitForm() {
    const { file, name, method, options } = state;
    const fields = {
      ...filePreview.getFields(),
      name: name?.trim(),
      method,
      options: options?.trim(),
    };
    setChildren(filePreview.errorContainer); // the fit returns the same error
    runner.runTask("Sending the table", (onRequest) => startFit(file, fields, onRequest));
  }

  function resetForm() {
    saveFormState("fit", {});
    refreshPage();
  }

  const { target, group, time, weight } = columnEditor.roleControls;
  const hasOptionalRole = state.group || state.time || state.weight || state.split;
  const split = labelControl(
    "Hold rows out",
    bindControl(createSelect(SPLIT_OPTIONS), state, "split"),
    "“Detect” looks for copies, subjects and change over time. “At random” looks for none.",
  );
  const settingsPanel = createPanel(
    "What to fit",
    null,
    target,
    labelControl("Name", nameInput),
    labelControl("Method", bindControl(createSelect(METHOD_OPTIONS), state, "method")),
    createDisclosure("Group, time and weight", hasOptionalRole, group, time, weight, split),
    createDisclosure(
      "More options",
      state.missingValues || state.options,
      labelControl(
        "Texts that mean missing",
        createInput("missingValues", { placeholder: "-999, n.d." }),
        "They add to NA, ? and the other usual ones.",
      ),
      labelControl(
        "The method's options",
        createInput("options", { placeholder: '{"balanced": true}', spellcheck: "false" }),
        "JSON. Those left out are chosen by validation.",
      ),
    ),
    submitButton,
    createButton("Start over", resetForm, ".link.more"),
  );
  const { controls, status, errorContainer } = filePreview;
  const previewPanel = createPanel("How the file is read", null, controls, status, previewBody);
  const rightColumn = h("div.stack", runner.element, errorContainer, previewPanel);
  const element = createForm("form.fit-form", submitForm, settingsPanel, rightColumn);
  setAttributes(element, { onchange: handleChange, oninput: runner.clearError });
  return { element, openFile };
}

const parseList = (text = "") =>
  text
    .split(",")
    .map((item) => item.trim())
    .filter(Boolean);
