// The model card, rendered as a summary and panels.

import { createAccuracyChart, createFractionBar, createTrack } from "../components/charts.js";
import {
  createSearchableList,
  createSearchableTable,
  renderStaticList,
} from "../components/lists.js";
import { createWarningList } from "../components/messages.js";
import { createDisclosure, createPanel, h, renderName } from "../lib/dom.js";
import { FEATURE_KIND_LABELS, formatInteger, formatPercent, formatScore } from "../lib/format.js";
import { getModelUrl } from "../lib/navigation.js";

const SPLIT_DESCRIPTIONS = {
  rows: () => "Scored on held-out rows, picked at random.",
  similar_rows: () => "Scored on held-out rows, with copies and near-copies held out together.",
  group: (column) => [
    "Scored on new subjects: all rows of one ",
    column,
    " were held out together.",
  ],
  time: (column) => ["Scored on later rows than it learned from, by ", column, "."],
};

// Nearly every table has this warning. Any other may affect the interpretation of the scores.
const isMinorWarning = ({ code }) => code === "missing_values";

/** Return the scores that are comparable between cards, by display name. */
export const formatMainScores = ({ validation }) => ({
  Accuracy: validation && formatPercent(validation.accuracy),
  "ROC AUC": formatScore(validation?.roc_auc),
  "Average precision": formatScore(validation?.average_precision),
});

export function createCardSummary(card) {
  const { validation, rows, features, method, warnings } = card;
  const missingShareSum = features.reduce((sum, feature) => sum + feature.missing_share, 0);
  const statistics = {
    ...formatMainScores(card),
    Rows: formatInteger(rows),
    Features: formatInteger(features.length),
    "Cells missing": formatPercent(missingShareSum / features.length),
    Method: method,
  };
  const { by, column } = validation?.split ?? { by: "rows" };
  const split = validation && SPLIT_DESCRIPTIONS[by](h("b", renderName(column ?? "subject")));
  const majorWarnings = warnings.filter((warning) => !isMinorWarning(warning));
  return [
    h("div", createDefinitionList("dl.statistics", statistics), split && h("p.muted.split", split)),
    createWarningList(majorWarnings, 3),
  ];
}

export function createAccuracyPanel({ validation }) {
  const title = "Accuracy as fields go missing";
  if (!validation) return createPanel(title, "The table had too few rows to hold any out.");
  const subtitle = "On held-out rows, by the share of cells hidden.";
  return createPanel(title, subtitle, createAccuracyChart(validation));
}

export function createFeaturesPanel({ features }) {
  const hasImportance = features.some((feature) => "importance" in feature);
  const getSortKey = ({ importance = 0, missing_share }) =>
    hasImportance ? importance : missing_share;
  const items = features.toSorted((a, b) => getSortKey(b) - getSortKey(a));
  const renderImportance = ({ importance = 0 }) => {
    const value = Math.max(0, importance);
    return h(
      "span.share.wide",
      createTrack(value && value / items[0].importance),
      value.toFixed(3),
    );
  };
  const renderCells = (feature) => [
    h("td.muted", FEATURE_KIND_LABELS[feature.kind]),
    hasImportance && h("td", renderImportance(feature)),
    h("td", createFractionBar(feature.missing_share, ".missing")),
  ];
  const headings = ["Feature", "Kind", hasImportance && "Importance", "Missing"].filter(Boolean);
  const table = createSearchableTable(items, headings, renderCells, "features");
  const subtitle = "Importance is how much held-out log loss rises without the feature.";
  return createPanel("Features", hasImportance && subtitle, table);
}

export function createClassesPanel({ validation }) {
  if (!validation?.per_class) return null;
  const items = validation.per_class.map((scores) => ({ ...scores, name: String(scores.label) }));
  const renderCells = ({ rows, precision, recall }) => [
    h("td", formatInteger(rows)),
    h("td", createFractionBar(precision)),
    h("td", createFractionBar(recall)),
  ];
  const subtitle = "How often each label is right, and how much of its class it finds.";
  const headings = ["Class", "Rows", "Precision", "Recall"];
  return createPanel(
    "Classes",
    subtitle,
    createSearchableTable(items, headings, renderCells, "classes"),
  );
}

export function createDetailsPanel(card) {
  const { dataset_version: version, parent, key, weight, parameters, validation, ignored } = card;
  const isParentModel = parent?.includes("-");
  const parentCode = parent && renderCode(parent);
  const properties = {
    "Held-out log loss": validation && renderCode(validation.log_loss),
    "Dataset version": renderCode(version),
    "Refitted from": isParentModel ? h("a", { href: getModelUrl(parent) }, parentCode) : parentCode,
    "Training rows in the model": card.contains_rows ? "Yes, in every export" : "None",
    Key: key && renderName(key),
    "Rows weighted by": weight && renderName(weight),
  };
  const ignoredList = createSearchableList({
    renderItem: ({ name, reason }) => createDefinition(renderName(name), `left out: ${reason}`),
    body: h("dl.properties"),
    pluralName: "columns left out",
  });
  const parameterItems = Object.entries(parameters).map(([name, value]) =>
    createDefinition(name, renderCode(value)),
  );
  return createPanel(
    "Details",
    null,
    h(
      "div",
      createDefinitionList("dl.properties", properties),
      ignored.length > 0 && renderStaticList(ignored, ignoredList),
    ),
    card.warnings.filter(isMinorWarning).map(({ message }) => h("small", message)),
    createDisclosure("The method's parameters", false, h("dl.properties", parameterItems)),
  );
}

const renderCode = (value) =>
  h("code", `${typeof value === "number" && value % 1 ? value.toPrecision(3) : value}`);

const createDefinition = (term, value) => h("div", h("dt", term), h("dd", value));

/** Entries with an empty value are omitted. */
const createDefinitionList = (selector, values) =>
  h(
    selector,
    Object.entries(values).map(([term, value]) => value && createDefinition(term, value)),
  );
