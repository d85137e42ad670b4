// The controls of a file's read options, and the service's preview of the file.

import { previewRecords } from "../lib/api.js";
import {
  bindControl,
  createCheckbox,
  createDisclosure,
  createSelect,
  h,
  labelCheckbox,
  labelControl,
  setChildren,
  setOptions,
} from "../lib/dom.js";
import { formatCount } from "../lib/format.js";
import { ApiError, coalesceRequests } from "../lib/http.js";
import { createDropZone } from "./files.js";
import { createErrorAlert, createWarningList } from "./messages.js";
import { createProgressIndicator } from "./task.js";

const HEADER_OPTIONS = [
  ["", "Detect"],
  ["true", "The first row"],
  ["false", "None"],
];
const DECIMAL_OPTIONS = [
  ["", "Detect"],
  [".", "Point: 1,234.5"],
  [",", "Comma: 1.234,5"],
];
// A refused workbook has no preview to list its sheets, but `sheet` also accepts a tab number.
const TAB_NUMBERS = Array.from({ length: 20 }, (_, index) => `${index + 1}`);

/**
 * Preview `state.file` by calling `fetchPreview` with the read options and `getExtraFields()`.
 * `onPreview` receives the response, or null if the request fails.
 */
export function createFilePreview(state, { fetchPreview, getExtraFields, onPreview }) {
  const sheetSelect = bindControl(createSelect([]), state, "sheet");
  const sheetControl = labelControl("Sheet", sheetSelect);
  const [status, errorContainer] = [h("div.preview-status"), h("div")];
  let lastFieldsJson, progress;

  const getFields = () => ({
    sheet: state.sheet,
    header: state.header,
    decimal: state.decimal,
    bad_values: state.acceptBadValues && "missing",
    ...getExtraFields(),
  });
  const requestPreview = coalesceRequests(
    (upload) => fetchPreview(...upload, progress.trackRequest),
    (preview) => showPreview(preview, preview.problem && new ApiError(preview.problem)),
    (error) => showPreview(null, error),
  );

  function loadPreview() {
    lastFieldsJson = JSON.stringify(getFields());
    progress ??= createProgressIndicator("Reading the file");
    setChildren(status, progress.element);
    errorContainer.ariaBusy = true; // clearing it now would shift the layout during a click
    requestPreview([state.file, getFields()]);
  }

  /** Reload the preview if a field has changed. */
  function updatePreview() {
    if (state.file && lastFieldsJson !== JSON.stringify(getFields())) loadPreview();
  }

  function showPreview(preview, error) {
    progress = null;
    errorContainer.ariaBusy = false;
    if (preview) showSheets(preview);
    else if (error.status === 422 && sheetControl.hidden && /\.xls[xm]$/i.test(state.file.name)) {
      showSheets({ sheets: TAB_NUMBERS });
    }
    setChildren(
      status,
      preview && h("p.muted", { role: "status" }, formatCount(preview.rows, "row")),
    );
    setChildren(errorContainer, error && createErrorAlert(error, loadPreview));
    onPreview(preview);
  }

  function showSheets({ sheets = [], sheet }) {
    if (state.sheet && sheet) state.sheet = sheet; // replaces a tab number with the sheet's name
    const defaultOption = ["", state.sheet || !sheet ? "Detect" : `${sheet} (detected)`];
    setOptions(sheetSelect, [defaultOption, ...sheets.map((name) => [name, name])], state.sheet);
    sheetControl.hidden = sheets.length < 2 && !state.sheet;
  }

  /** The read options apply to the new file, except for the sheet, which it may not have. */
  function openFile(file) {
    if (state.file && file.name !== state.file.name) state.sheet = "";
    state.file = file;
    progress?.abortRequest(); // the previous file may still be uploading
    showSheets({ sheets: state.sheet ? [state.sheet] : [] });
    loadPreview();
  }

  const controls = [
    h(
      "div.read-options",
      sheetControl,
      labelControl("Header", bindControl(createSelect(HEADER_OPTIONS), state, "header")),
      labelControl("Decimal mark", bindControl(createSelect(DECIMAL_OPTIONS), state, "decimal")),
    ),
    labelCheckbox(
      "Count unreadable cells as missing",
      bindControl(createCheckbox(), state, "acceptBadValues"),
    ),
  ];
  return { controls, status, errorContainer, getFields, openFile, updatePreview };
}

/**
 * An input for a file of queries, which is validated against the model when it is selected.
 * `onChange` receives the preview if the file is valid, and null while it is pending or invalid.
 */
export function createQueryFileInput(modelId, prompt, state, onChange) {
  const filePreview = createFilePreview(state, {
    fetchPreview: (...upload) => previewRecords(modelId, ...upload),
    getExtraFields: () => ({ unknown_fields: state.acceptUnknown && "ignore" }),
    onPreview(preview) {
      const isValid = preview && !preview.problem;
      if (!isValid && !preview?.unknown.length) readOptions.open = true;
      acceptControl.hidden = !preview?.unknown.length;
      setChildren(warnings, preview && createWarningList(preview.warnings));
      onChange(isValid ? preview : null);
    },
  });
  const acceptControl = labelCheckbox(
    "Accept columns that the model does not know",
    bindControl(createCheckbox(), state, "acceptUnknown"),
  );
  const isCustomized = state.sheet || state.header || state.decimal || state.acceptBadValues;
  const readOptions = createDisclosure("How the file is read", isCustomized, filePreview.controls);
  const warnings = h("div");

  function openFile(file) {
    details.hidden = false;
    acceptControl.hidden = true;
    filePreview.openFile(file);
    clearPreview();
  }

  function clearPreview() {
    setChildren(warnings);
    onChange(null);
  }

  function handleChange() {
    filePreview.updatePreview();
    clearPreview();
  }

  const children = [
    filePreview.status,
    filePreview.errorContainer,
    warnings,
    acceptControl,
    readOptions,
  ];
  const details = h("div.stack", { hidden: true, onchange: handleChange }, children);
  const element = [createDropZone(prompt, openFile, state.file), details];
  if (state.file) openFile(state.file);
  return { element, getFields: filePreview.getFields };
}
