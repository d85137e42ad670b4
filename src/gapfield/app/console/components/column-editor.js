// The controls that assign a role or a kind to the columns of a previewed table.

import {
  bindControl,
  createSelect,
  createTableHead,
  h,
  labelControl,
  renderName,
  setChildren,
  setOptions,
} from "../lib/dom.js";
import { FEATURE_KIND_LABELS, formatCount } from "../lib/format.js";
import { createFractionBar } from "./charts.js";
import { createSearchableList } from "./lists.js";
import { createWarningList } from "./messages.js";

const KIND_LABELS = { ...FEATURE_KIND_LABELS, ignore: "Leave out" };
const ROLES = {
  target: { label: "Column to predict", placeholder: "Choose a column" },
  group: {
    label: "Group",
    placeholder: "Detect",
    hint: "Names the subject of each row, such as a patient. The card then scores new subjects.",
  },
  time: {
    label: "Time",
    placeholder: "None",
    hint: "Dates or numbers. The card then scores rows later than those learned from.",
  },
  weight: { label: "Weight", placeholder: "None", hint: "How much each row counts." },
};
// The only kind that a column with this role can have, and the label of that option.
const ROLE_KIND_OPTIONS = {
  target: ["categorical", "Target: each value a class"],
  time: ["datetime", "Time, and a feature"],
};
const TARGET_NAME_PATTERN = /^(target|label|class|outcome|y)$/i;
const MAX_TYPICAL_CLASSES = 30;

/**
 * `state` holds a column name for each role, and `kinds`, a Map by column name. The setting of an
 * absent column is retained, and applies again if the next file has that column.
 */
export function createColumnEditor(state) {
  state.kinds ??= new Map();
  const roleSelects = {};
  const roleControls = {};
  for (const [role, { label, hint }] of Object.entries(ROLES)) {
    const select = createSelect([], null, { required: role === "target" });
    roleSelects[role] = bindControl(select, state, role);
    roleControls[role] = labelControl(label, select, hint);
  }
  const rows = new Map();
  const body = h("tbody");
  const head = createTableHead("Column", "Read as", "Missing", "Values");
  const container = h("table.responsive.columns", head, body);
  const list = createSearchableList({
    renderItem: renderRow,
    body,
    container,
    pluralName: "columns",
  });
  const warnings = h("div");
  let columnNames, classes;

  const hasColumn = (name) => !columnNames || columnNames.has(name);
  const getRole = (name) => Object.keys(ROLES).find((role) => name && state[role] === name);

  /** Return the column's declared kind, unless its role excludes that kind. */
  function getKind(name) {
    const [role, kind] = [getRole(name), state.kinds.get(name)];
    return !role || kind === ROLE_KIND_OPTIONS[role]?.[0] ? kind : undefined;
  }

  function getFields() {
    const declaredNames = [...state.kinds.keys()].filter(hasColumn);
    const getNames = (kind) => declaredNames.filter((name) => getKind(name) === kind);
    return Object.fromEntries([
      ...Object.keys(ROLES).map((role) => [role, hasColumn(state[role]) ? state[role] : ""]),
      ...Object.keys(KIND_LABELS).map((kind) => [kind, getNames(kind)]),
    ]);
  }

  /** `isRenamed` means that `preview` has the previous columns under different names. */
  function showPreview(preview, isRenamed) {
    const { columns } = preview;
    const newNames = columns.map(({ name }) => name);
    if (isRenamed && columnNames?.size === newNames.length)
      renameColumns([...columnNames], newNames);
    [columnNames, classes] = [new Set(newNames), preview.classes];
    // Only the first table's target is inferred: the user may have accepted it without an event.
    state.target ??= inferTarget(columns).name;
    const options = columns.map(({ name, distinct }) => [
      name,
      `${name} (${formatCount(distinct, "value")})`,
    ]);
    for (const [role, { placeholder }] of Object.entries(ROLES)) {
      setOptions(roleSelects[role], [["", placeholder], ...options], state[role]);
    }
    list.setItems(columns);
    list.pinItems(newNames.filter((name) => getRole(name) || getKind(name)));
    setChildren(warnings, createWarningList(getAbsentColumnWarnings()));
  }

  function renameColumns(oldNames, newNames) {
    const getNewName = (name) => newNames[oldNames.indexOf(name)] ?? name;
    for (const role of Object.keys(ROLES)) state[role] &&= getNewName(state[role]);
    state.kinds = new Map([...state.kinds].map(([name, kind]) => [getNewName(name), kind]));
  }

  function clearSettings() {
    for (const role of Object.keys(ROLES)) delete state[role];
    state.kinds.clear();
  }

  function getAbsentColumnWarnings() {
    const roles = Object.entries(ROLES).map(([role, { label }]) => [state[role], label]);
    const kinds = [...state.kinds].map(([name, kind]) => [name, KIND_LABELS[kind]]);
    return [...roles, ...kinds]
      .filter(([name, label]) => name && label && !hasColumn(name))
      .map(([name, label]) => ({
        message: `This table has no column '${name}', so the setting “${label}” is ignored.`,
      }));
  }

  /** Rows are updated in place, so that a new preview does not move the focus. */
  function renderRow(column) {
    const { name } = column;
    if (!rows.has(name)) rows.set(name, createRow(name));
    const { element, select, note, missingCell, examplesCell } = rows.get(name);
    const [role, kind] = [getRole(name), getKind(name)];
    const hasClasses = role === "target" && classes;
    element.classList.toggle("has-role", Boolean(role));
    setOptions(select, getKindOptions(column, role, kind), kind);
    setChildren(note, !role && kind !== "ignore" && getColumnNote(column, kind));
    setChildren(missingCell, createFractionBar(column.missing_share, ".missing"));
    setChildren(examplesCell, hasClasses ? formatClasses(classes) : column.examples.join(" · "));
    return element;
  }

  function createRow(name) {
    const saveKind = () => state.kinds.set(name, select.value);
    const select = createSelect([], null, { "aria-label": `Read ${name} as`, oninput: saveKind });
    const [note, missingCell, examplesCell] = [h("small"), h("td"), h("td.muted.examples")];
    const nameCell = h("th", { scope: "row" }, renderName(name));
    const element = h("tr", nameCell, h("td", select, note), missingCell, examplesCell);
    return { element, select, note, missingCell, examplesCell };
  }

  return { roleControls, warnings, table: list.element, getFields, showPreview, clearSettings };
}

function getKindOptions({ kind, ignored }, role, declaredKind) {
  if (role) {
    const label = role === "target" ? "Target" : ROLES[role].label;
    return [["", label], ROLE_KIND_OPTIONS[role]].filter(Boolean);
  }
  const isDetected = !declaredKind && (ignored || kind);
  const defaultLabel = isDetected ? `${KIND_LABELS[kind] ?? "Left out"} (detected)` : "Detect";
  return [["", defaultLabel], ...Object.entries(KIND_LABELS)];
}

const getColumnNote = ({ ignored, note }, declaredKind) =>
  ignored && declaredKind ? `Left out: ${ignored}` : (ignored ?? note);

const formatClasses = (classes) =>
  `${formatCount(classes.length, "class", "classes")}: ` +
  classes.slice(0, MAX_TYPICAL_CLASSES).join(" · ");

const inferTarget = (columns) =>
  columns.find(({ name }) => TARGET_NAME_PATTERN.test(name)) ??
  columns.findLast(
    ({ kind, distinct }) => kind && distinct > 1 && distinct <= MAX_TYPICAL_CLASSES,
  ) ??
  columns.at(-1);
