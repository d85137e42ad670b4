// The view of a prediction: its label, memberships, prediction set and decision.

import { createBar, createTrack } from "../components/charts.js";
import { createFieldPlot } from "../components/field-plot.js";
import { createCollapsibleList } from "../components/lists.js";
import { h, renderName, setAttributes, setChildren } from "../lib/dom.js";
import { formatCount, formatPercent } from "../lib/format.js";

const COLOR_COUNT = 8;
const INITIAL_CLASS_COUNT = 6;
const MAX_ORDINARY_NOVELTY = 0.99;

export function createPredictionView({ classes, features }) {
  const plot = createFieldPlot(396, 216);
  const [summary, stickySummary, decision] = [h("p.prediction"), h("p.prediction"), h("p.row")];
  const noveltyContainer = h("div.novelty");
  const membershipList = createCollapsibleList({
    renderItem: ({ name, membership, color }) =>
      createBar(renderName(name), createTrack(membership), formatPercent(membership), {
        "--color": color,
      }),
    body: h("ul.bars"),
    initialCount: INITIAL_CLASS_COUNT,
    formatToggle(hiddenItems) {
      const total = hiddenItems.reduce((sum, item) => sum + item.membership, 0);
      return `${formatCount(hiddenItems.length, "other")}, ${formatPercent(total)} in all`;
    },
  });
  const plausibleList = createCollapsibleList({
    renderItem: ({ name }) => createClassChip(name),
    body: h("span.row"),
    initialCount: INITIAL_CLASS_COUNT,
  });
  const indices = new Map(classes.map((label, index) => [String(label), index]));
  // The service may serialize a numeric key of `memberships` differently from String(label).
  const getClassIndex = (name) => indices.get(String(name)) ?? indices.get(String(Number(name)));
  const getClassColor = (name) => `var(--class-${getClassIndex(name) % COLOR_COUNT})`;
  const createClassChip = (name) =>
    h("span.chip.class", { "--color": getClassColor(name) }, renderName(name));

  function showPrediction(prediction, threshold) {
    const rankedClasses = Object.entries(prediction.memberships)
      .map(([name, membership]) => ({
        name,
        membership,
        index: getClassIndex(name),
        color: getClassColor(name),
      }))
      .sort((a, b) => b.membership - a.membership);
    const plausibleIndices = new Set(prediction.plausible.map(getClassIndex));
    plot.drawClasses(rankedClasses.slice(0, INITIAL_CLASS_COUNT).sort((a, b) => a.index - b.index));
    membershipList.setItems(rankedClasses);
    plausibleList.setItems(rankedClasses.filter(({ index }) => plausibleIndices.has(index)));
    showSummary(prediction, rankedClasses[0].membership);
    setChildren(noveltyContainer, prediction.observed > 0 && renderNovelty(prediction.novelty));
    decision.hidden = !("decision" in prediction);
    const caption = h("span.muted", `Decision at ${threshold}`);
    setChildren(decision, !decision.hidden && [caption, createClassChip(prediction.decision)]);
  }

  function showSummary({ label, observed }, membership) {
    const percent = formatPercent(membership);
    const caption = `${observed} of ${formatCount(features.length, "field")} known`;
    for (const element of [summary, stickySummary]) {
      setAttributes(element, { "--color": getClassColor(label) });
      setChildren(element, renderName(label), " ", h("b", percent), " ", h("small", caption));
    }
  }

  return {
    element: [summary, plot.element, membershipList.element, noveltyContainer, decision],
    plausibleClasses: plausibleList.element,
    summary,
    stickySummary,
    getClassColor,
    showPrediction,
  };
}

function renderNovelty(novelty) {
  const text = `Novelty: less typical than ${formatPercent(novelty)} of training records.`;
  if (novelty <= MAX_ORDINARY_NOVELTY) return h("small", text);
  return h("p.warning", text, " Check its values, and trust the answer less.");
}
