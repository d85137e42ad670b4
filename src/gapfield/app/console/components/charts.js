// Bar charts, and the line chart of accuracy by deficiency level.

import { createSvg, h } from "../lib/dom.js";
import { formatPercent } from "../lib/format.js";

const MIN_LABEL_SPACING = 0.2;

/** `size` and `offset` are fractions of the track's width. Screen readers read the value instead. */
export const createTrack = (size, classSelector = "", offset = 0) =>
  h(`span.track${classSelector}`, { "aria-hidden": true, "--size": size, "--offset": offset });

/** Return one row of a bar chart. */
export const createBar = (label, track, value, attributes = {}) =>
  h("li", attributes, h("span.bar-label", label), track, h("span.bar-value", value));

export const createFractionBar = (fraction, classSelector) =>
  h("span.share", createTrack(fraction, classSelector), formatPercent(fraction));

/** Coordinates are percentages, so that the text does not scale with the chart. */
export function createAccuracyChart({ levels: points, majority_accuracy: baseline }) {
  const minAccuracy = Math.min(baseline, ...points.map(({ accuracy }) => accuracy));
  const tickStep = minAccuracy < 0.45 ? 0.25 : 0.1;
  const axisMin = Math.max(0, Math.floor((minAccuracy - 0.03) / tickStep) * tickStep);
  const toX = (level) => `${6 + 88 * level}%`;
  const toY = (accuracy) => `${(100 * (1 - accuracy)) / (1 - axisMin)}%`;
  const createHorizontalLine = (selector, accuracy) =>
    createSvg(selector, { x1: 0, x2: "100%", y1: toY(accuracy), y2: toY(accuracy) });

  const tickCount = Math.round((1 - axisMin) / tickStep) + 1;
  const ticks = Array.from({ length: tickCount }, (_, index) => 1 - index * tickStep);
  const grid = ticks.map((tick) => [
    createHorizontalLine("line.grid", tick),
    createSvg("text.tick", { x: -8, y: toY(tick), dy: 4 }, Math.round(tick * 100)),
  ]);
  const segments = points.slice(1).map(({ level, accuracy }, index) => {
    const start = { x1: toX(points[index].level), y1: toY(points[index].accuracy) };
    return createSvg("line.segment", { ...start, x2: toX(level), y2: toY(accuracy) });
  });
  const markers = points.map(({ level, accuracy }) =>
    createSvg("circle", { cx: toX(level), cy: toY(accuracy), r: 4.5 }),
  );
  const labels = selectLabeledPoints(points).map(({ level, accuracy }) => [
    createSvg("text.value", { x: toX(level), y: toY(accuracy), dy: -11 }, formatPercent(accuracy)),
    createSvg("text", { x: toX(level), y: "100%", dy: 20 }, formatLevel(level)),
  ]);
  const description = points
    .map(({ level, accuracy }) => `${formatLevel(level)}: ${formatPercent(accuracy)}`)
    .join("; ");
  const attributes = { role: "img", "aria-label": `Accuracy by cells hidden. ${description}.` };
  const baselineLine = createHorizontalLine("line.baseline", baseline);
  return h(
    "figure.curve",
    h("div", createSvg("svg", attributes, grid, baselineLine, segments, markers, labels)),
    h(
      "figcaption.row",
      h("span.legend", "This model"),
      h("span.legend.baseline", `Always the commonest class: ${formatPercent(baseline)}`),
    ),
  );
}

/** Return the points whose labels do not overlap on a phone. The last point is always included. */
const selectLabeledPoints = (points) =>
  points.reduceRight(
    (selected, point) =>
      selected[0]?.level - point.level < MIN_LABEL_SPACING ? selected : [point, ...selected],
    [],
  );

const formatLevel = (level) => ({ 0: "none", 1: "all but one" })[level] ?? formatPercent(level);
