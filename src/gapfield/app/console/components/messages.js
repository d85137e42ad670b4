// Error alerts, warning lists and the toast.

import { createButton, h, renderName } from "../lib/dom.js";
import { createCollapsibleList, renderStaticList } from "./lists.js";

const TOAST_DURATION_MS = 5000;

// A message's closing sentence is advice that names request parameters. These sentences replace
// it, and name the page's controls. A key is `code`, or `code:parameter` if the code is not enough.
const ADVICE = {
  ambiguous_header: "Set “Header” to “None”, or to “The first row” if that row is the header.",
  ambiguous_decimal_mark: "Choose the “Decimal mark”.",
  unknown_sheet: "Set “Sheet” to one of them.",
  "bad_values:bad_values":
    "Correct the cells, or tick “Count unreadable cells as missing”. In a fit, you can also set " +
    "“Texts that mean missing”, or read the column as “Categories” or “Leave out”.",
  unknown_fields: "Correct the name, or tick “Accept columns that the model does not know”.",
  continuous_target: "Group them into classes, or read the column as “Target: each value a class”.",
  no_features: "Add columns, or read some as “Numbers”, “Categories” or “Text”.",
  "incompatible_model:force": "Tick “Force the move” to move the alias anyway.",
  other_sheets: "Set “Sheet” to read another.",
  na_as_category: "If it means missing, list it in “Texts that mean missing”.",
  possible_leak: "If it is not known before the label is, choose “Leave out” for it.",
  informative_column:
    "If it is known before the label is, put its informative part in a column of its own, or " +
    "read it as “Text” or “Numbers”.",
  changes_over_time: "To hold rows out at random instead, set “Hold rows out” to “At random”.",
  related_rows: "If a column identifies the subjects, fit with it as “Group”.",
};

/** Return the message of an error or warning, with its advice adapted to the console. */
export function formatMessage({ message, code, parameter }) {
  // The validation errors of `options` and `options.NAME` have no advice to replace.
  if (parameter?.split(".")[0] === "options") return `${message} Correct “The method's options”.`;
  const advice = ADVICE[`${code}:${parameter}`] ?? ADVICE[code];
  return advice ? `${message.slice(0, message.lastIndexOf(". ") + 1)} ${advice}` : message;
}

/** The alert has a retry button if the error is retryable and `onRetry` is passed. */
export function createErrorAlert(error, onRetry) {
  const cellErrors = (error.errors ?? []).filter((item) => "row" in item);
  return h(
    "div.error",
    { role: "alert" },
    h("p", formatMessage(error)),
    cellErrors.length > 0 && createCellErrorList(cellErrors),
    error.isRetryable && onRetry && h("p", createButton("Try again", onRetry, ".small")),
  );
}

function createCellErrorList(cellErrors) {
  function renderItem({ row, field, message }) {
    // The message of a file's cell ends with its line number. Otherwise, add the 1-based index.
    const position = !/\((line|row) [\d,]+\)$/.test(message) && ` (record ${row + 1})`;
    return h("li", field && [h("b", renderName(field)), ": "], message, position);
  }
  const list = createCollapsibleList({ renderItem, body: h("ul"), initialCount: 3 });
  return renderStaticList(cellErrors, list);
}

export function createWarningList(warnings, initialCount = 5) {
  function renderItem(warning) {
    const { message, field, rows } = warning;
    const column = field && !message.includes(field) && `Column: ${field}. `;
    const records = rows && `Records: ${rows.map((row) => row + 1).join(", ")}.`;
    return h("li", formatMessage(warning), h("small", column, records));
  }
  const list = createCollapsibleList({ renderItem, body: h("ul.warnings"), initialCount });
  return warnings.length > 0 && h("div", { role: "status" }, renderStaticList(warnings, list));
}

let toastTimer;

/** The toast is a live region, so screen readers announce `message`. */
export function showToast(message) {
  const element = document.querySelector("#toast");
  element.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), TOAST_DURATION_MS);
}
