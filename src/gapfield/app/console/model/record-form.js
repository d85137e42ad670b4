// The form for one record. An empty field is a missing value.

import { createSearchableList } from "../components/lists.js";
import { formatMessage } from "../components/messages.js";
import { createSelect, generateId, h, renderName, setAttributes, setChildren } from "../lib/dom.js";

const MAX_SELECT_OPTIONS = 50;
const INITIAL_FIELD_COUNT = 14;
const MS_PER_DAY = 86_400_000;
const DATETIME_PATTERN = /^\d{4}-\d\d-\d\d(T\d\d:\d\d)?$/;

/** The form updates `inputValues`, a Map of the non-empty inputs by field name, in place. */
export function createRecordForm(features, inputValues, onChange) {
  const fields = new Map(); // created lazily, since a model may have thousands of features
  let messages = new Map();
  let hasErrors = false;
  let suggestedName;

  function createField(feature) {
    const { name } = feature;
    const input = createInput(feature, inputValues.get(name));
    const { control } = input;
    const message = h("small.field-message", { id: generateId() });
    const handleInput = () => {
      if (input.getValue()) inputValues.set(name, input.getValue());
      else inputValues.delete(name);
      list.pinItems([name]); // a field that the search revealed must stay visible after it
      updateField(name);
      onChange();
    };
    setAttributes(control, { id: generateId(), "aria-describedby": message.id });
    input.setValue(inputValues.get(name) ?? "");
    const label = h("label", { for: control.id }, renderName(name));
    const row = h("div.record-field", { oninput: handleInput }, label, input.element, message);
    fields.set(name, { ...input, message, row });
    updateField(name);
    return fields.get(name);
  }

  function updateField(name) {
    const { row, control, message } = fields.get(name);
    row.classList.toggle("missing", !inputValues.has(name));
    row.classList.toggle("suggested", name === suggestedName && !inputValues.has(name));
    setAttributes(control, { "aria-invalid": hasErrors && messages.has(name) });
    setChildren(message, messages.get(name));
  }

  const updateFields = () => fields.forEach((_, name) => updateField(name));
  const list = createSearchableList({
    renderItem: (feature) => (fields.get(feature.name) ?? createField(feature)).row,
    body: h("div.record-fields"),
    pluralName: "fields",
    initialCount: INITIAL_FIELD_COUNT,
  });
  list.setItems(features);
  list.pinItems(inputValues.keys());

  return {
    element: list.element,
    getRecord() {
      const entries = features
        .filter(({ name }) => inputValues.has(name))
        .map(({ name, kind }) => [name, parseInput(kind, inputValues.get(name))]);
      return Object.fromEntries(entries);
    },
    clearFields() {
      inputValues.clear();
      for (const { setValue } of fields.values()) setValue("");
      updateFields();
      onChange();
    },
    focusField(name) {
      list.clearSearch();
      list.pinItems([...inputValues.keys(), name]);
      fields.get(name).control.focus();
    },
    /** Show errors or warnings below their fields. */
    showMessages(items, areErrors) {
      messages = new Map(items.map((item) => [item.field, formatMessage(item)]));
      hasErrors = areErrors;
      updateFields();
    },
    suggestField(name) {
      suggestedName = name;
      updateFields();
    },
  };
}

/** Return the `element` to display, the `control` to label and focus, and the value's accessors. */
function createInput(feature, initialValue) {
  // A value entered for the alias's previous model may not be an ISO 8601 date.
  if (feature.kind === "datetime" && (!initialValue || DATETIME_PATTERN.test(initialValue))) {
    return createDatetimeInput(feature.name);
  }
  const element = createControl(feature, initialValue);
  const [control] = element;
  const setValue = (value) => (control.value = value);
  return { element, control, getValue: () => control.value.trim(), setValue };
}

/** Two inputs, since `datetime-local` has no value until its time is entered too. */
function createDatetimeInput(name) {
  const control = h("input", { type: "date", max: "9999-12-31" });
  const timeInput = h("input", { type: "time", "aria-label": `${name}: time of day, optional` });
  return {
    element: h("span.datetime", control, timeInput),
    control,
    getValue: () => control.value && [control.value, timeInput.value].filter(Boolean).join("T"),
    setValue: (value) => ([control.value, timeInput.value = ""] = value.split("T")),
  };
}

function createControl({ kind, categories = [], low, high, date, unit, duration }, initialValue) {
  if (kind === "text") return [h("textarea", { rows: 3, placeholder: "missing" })];
  const attributes = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  if (kind === "numeric") {
    const range = date ? `${formatEpochDay(low)} to ${formatEpochDay(high)}` : `${low} to ${high}`;
    const placeholder = [range, duration ? "seconds" : unit].filter(Boolean).join(" ");
    // The decimal keypad of a phone has no minus sign.
    return [h("input", { ...attributes, placeholder, inputmode: !date && low >= 0 && "decimal" })];
  }
  // A value entered for the alias's previous model may not be a category of this model.
  const isSelectable = initialValue === undefined || categories.includes(initialValue);
  if (isSelectable && categories.length > 0 && categories.length <= MAX_SELECT_OPTIONS) {
    return [createSelect([["", "missing"], ...categories.map((name) => [name, name])])];
  }
  const options = categories.map((value) => h("option", { value }));
  const datalist = h("datalist", { id: generateId() }, options);
  return [h("input", { ...attributes, placeholder: "missing", list: datalist.id }), datalist];
}

const formatEpochDay = (days) => new Date(days * MS_PER_DAY).toJSON()?.slice(0, 10);

/** Convert only a plain decimal number. The service parses or rejects any other string. */
function parseInput(kind, text) {
  return kind === "numeric" && /^-?\d{1,15}(\.\d*)?$/.test(text) ? Number(text) : text;
}
