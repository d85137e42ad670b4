// Views of an explanation: the fields to ask for next, and the evidence for a class.

import { createBar, createTrack } from "../components/charts.js";
import { createCollapsibleList } from "../components/lists.js";
import {
  createButton,
  createSelect,
  h,
  renderName,
  setAttributes,
  setChildren,
} from "../lib/dom.js";
import { formatCount, formatPercent, formatSigned } from "../lib/format.js";

const INITIAL_SUGGESTION_COUNT = 4;
const INITIAL_EVIDENCE_COUNT = 7;
const MAX_LIKELY_CATEGORIES = 3;
const MIN_GAIN = 0.005;
// Lower bounds of the axes, so that a small effect has a short bar even if it is the largest.
const MIN_GAIN_SCALE = 0.25;
const MIN_LOG_ODDS_SCALE = 1;

export const getSuggestedFeature = ({ ask_next: [best] }) =>
  best?.gain >= MIN_GAIN ? best.feature : undefined;

export function createAskNextView(onSelect) {
  const [body, caption] = [h("ol.bars.suggestions"), h("small")];
  let scale;

  function renderItem({ feature, gain, likely }) {
    const button = createButton(renderName(feature), () => onSelect(feature), ".link");
    const bar = createBar(button, createTrack(gain / scale), gain.toFixed(2));
    if (likely) bar.append(h("small.bar-note", "Likely ", renderLikely(likely)));
    return bar;
  }

  const list = createCollapsibleList({ renderItem, body, initialCount: INITIAL_SUGGESTION_COUNT });

  function showExplanation(explanation) {
    const suggestions = explanation.ask_next;
    const isInformative = getSuggestedFeature(explanation) !== undefined;
    scale = Math.max(MIN_GAIN_SCALE, suggestions[0]?.gain ?? 0);
    list.setItems(suggestions);
    body.classList.toggle("informative", isInformative);
    if (!suggestions.length) setChildren(caption, "Every field is known.");
    else if (isInformative) setChildren(caption, "Expected gain in bits, best first.");
    else setChildren(caption, "No one field would add much.");
  }

  return { element: h("div.stack", list.element, caption), showExplanation };
}

function renderLikely({ median, low, high, categories }) {
  if (!categories) return low === high ? `${median}` : `${median} (80%: ${low} to ${high})`;
  return Object.entries(categories)
    .sort((a, b) => b[1] - a[1]) // an object lists its integer keys first
    .slice(0, MAX_LIKELY_CATEGORIES)
    .map(([name, share], index) => [index > 0 && ", ", h("bdi", name), ` ${formatPercent(share)}`]);
}

const renderTerm = ({ term, log_odds: logOdds }) => [
  h("span.term", h("bdi", term), " ", formatSigned(logOdds, 2)),
  " ",
];

/** `getSelectedClass()` returns the class to explain, or undefined for the predicted label. */
export function createEvidenceView(classes, getClassColor, onchange) {
  const options = classes.map((label, index) => [index, String(label)]);
  const select = createSelect([["", "the answer"], ...options], "", { onchange });
  const [body, caption] = [h("ul.bars"), h("small")];
  const getSelectedClass = () => classes[select.value];
  let scale;

  function renderItem({ feature, log_odds: logOdds, missing, terms }) {
    const classSelector = logOdds < 0 ? ".signed.negative" : ".signed";
    const offset = 0.5 + Math.min(0, logOdds / scale);
    const track = createTrack(Math.abs(logOdds) / scale, classSelector, offset);
    const label = [renderName(feature), missing && h("span.missing-badge", "missing")];
    const bar = createBar(label, track, formatSigned(logOdds, 2));
    if (terms?.length) bar.append(h("small.bar-note", terms.map(renderTerm)));
    return bar;
  }

  const list = createCollapsibleList({
    renderItem,
    body,
    initialCount: INITIAL_EVIDENCE_COUNT,
    formatToggle: (hiddenItems) => formatCount(hiddenItems.length, "weaker field"),
  });

  function showExplanation({ evidence, label, base_log_odds: baseLogOdds }) {
    const explainedClass = getSelectedClass() ?? label;
    const getMagnitude = (item) => Math.abs(item.log_odds);
    scale = 2 * Math.max(MIN_LOG_ODDS_SCALE, ...evidence.map(getMagnitude));
    setAttributes(body, { "--color": getClassColor(explainedClass) });
    list.setItems(evidence.toSorted((a, b) => getMagnitude(b) - getMagnitude(a)));
    setChildren(
      caption,
      "What each field, or its gap, adds to the log odds of ",
      h("b", renderName(explainedClass)),
      `. A typical record has ${formatSigned(baseLogOdds, 2)}.`,
    );
  }

  const element = h("div.stack", h("label.row.muted", "For", select), list.element, caption);
  return { element, getSelectedClass, showExplanation };
}
