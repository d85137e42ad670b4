// The threshold slider of a binary model, and the `costs` that apply the threshold in the service.

import { createBar, createTrack } from "../components/charts.js";
import { showToast } from "../components/messages.js";
import { createButton, createPanel, h, renderName, setChildren } from "../lib/dom.js";
import { formatPercent } from "../lib/format.js";
import { session } from "../lib/session.js";

const formatThreshold = (threshold) => `${Number((threshold * 100).toFixed(1))}%`;
const createScoreBar = (name, score) => createBar(name, createTrack(score), formatPercent(score));

/** `getDecision()` returns the formatted `threshold` and its `costs`, or undefined if none is set. */
export function createThresholdPanel({ validation }, reference, onChange) {
  const { thresholds = [], positive } = validation ?? {};
  let selectedIndex = restoreSelectedIndex(reference, thresholds, positive);
  if (!thresholds.length) return { element: null, getDecision: () => undefined };
  const defaultIndex = Math.max(
    0,
    thresholds.findLastIndex(({ threshold }) => threshold <= 0.5),
  );
  const saveState = () => {
    const { threshold } = thresholds[selectedIndex] ?? {};
    session.saveThreshold(reference, selectedIndex === null ? null : { threshold, positive });
  };
  const slider = h("input", {
    type: "range",
    max: thresholds.length - 1,
    value: selectedIndex ?? defaultIndex,
    "aria-label": "Threshold",
    oninput: () => selectThreshold(slider.valueAsNumber),
    onchange: saveState,
  });
  const [rule, bars, caption] = [h("p.rule"), h("ul.bars"), h("small")];
  const resetButton = createButton("Use no threshold", resetThreshold, ".link.more");

  function getDecision() {
    if (selectedIndex === null) return undefined;
    const { threshold } = thresholds[selectedIndex];
    // The positive class has the lower expected cost when membership * cost >= 1 - membership.
    const cost = Number(((1 - threshold) / threshold).toPrecision(6));
    return { threshold: formatThreshold(threshold), costs: { [positive]: cost } };
  }

  function selectThreshold(index) {
    selectedIndex = index;
    renderThreshold();
    onChange();
  }

  function resetThreshold() {
    slider.value = defaultIndex;
    slider.focus();
    selectThreshold(null);
    saveState();
  }

  function renderThreshold() {
    const { threshold, precision, recall, flagged } = thresholds[selectedIndex ?? defaultIndex];
    slider.ariaValueText = formatThreshold(threshold);
    setChildren(rule, "Flag ", renderName(positive), " from ", h("b", formatThreshold(threshold)));
    setChildren(
      bars,
      createScoreBar("Records flagged", flagged),
      createScoreBar("Flags that are right (precision)", precision),
      createScoreBar("Cases caught (recall)", recall),
    );
    resetButton.hidden = selectedIndex === null;
    if (selectedIndex === null) {
      return setChildren(caption, "Slide to decide records and files by a threshold.");
    }
    const cost = Number(getDecision().costs[positive].toPrecision(3));
    setChildren(
      caption,
      `This suits a miss that costs ${cost} times a false flag. `,
      "The answer, the command and scored files now hold that decision.",
    );
  }

  renderThreshold();
  const subtitle = "What each threshold would flag among the held-out rows.";
  const element = createPanel("Threshold", subtitle, rule, slider, bars, caption, resetButton);
  return { element, getDecision };
}

/** The saved threshold may belong to the alias's previous model. */
function restoreSelectedIndex(reference, thresholds, positive) {
  const saved = session.loadThreshold(reference);
  if (!saved) return null;
  const index = thresholds.findIndex(({ threshold }) => threshold === saved.threshold);
  if (index >= 0 && saved.positive === positive) return index;
  session.saveThreshold(reference, null);
  const threshold = formatThreshold(saved.threshold);
  showToast(`The threshold of ${threshold} for ${saved.positive} does not apply to this model.`);
  return null;
}
