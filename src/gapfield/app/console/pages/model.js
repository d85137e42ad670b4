// The page of one model: the progress of its fit, and then its card, predictions and actions.

import { createErrorAlert, showToast } from "../components/messages.js";
import { createTaskRunner } from "../components/task.js";
import { createAliasChips, openSetAliasDialog } from "../dialogs/aliases.js";
import {
  openDeleteModelDialog,
  openExportDialog,
  openRenameDialog,
  openStopFitDialog,
} from "../dialogs/models.js";
import { findAlias, findModel, getModel, listAliases } from "../lib/api.js";
import { createButton, createPanel, h, renderName, setChildren } from "../lib/dom.js";
import { formatCount, formatPercent, formatTimestamp, getModelName } from "../lib/format.js";
import { refreshPage, startPolling } from "../lib/navigation.js";
import { session } from "../lib/session.js";
import {
  createAccuracyPanel,
  createCardSummary,
  createClassesPanel,
  createDetailsPanel,
  createFeaturesPanel,
} from "../model/card.js";
import { createLivePrediction } from "../model/live-prediction.js";
import { createScoringPanel } from "../model/scoring.js";
import { createThresholdPanel } from "../model/threshold.js";

const FIT_POLL_INTERVAL_MS = 400;
const ALIAS_POLL_INTERVAL_MS = 3000;

export async function createModelPage(reference, signal) {
  const [card, aliases] = await Promise.all([getModel(reference), listAliases()]);
  const runner = createTaskRunner();
  const header = [createHeader(card, aliases, runner), runner.element];
  if (card.status === "fitting") return h("div.stack", header, createProgressPanel(card, signal));
  if (card.status === "failed") {
    const errorAlert = createErrorAlert({ message: card.reason });
    return h("div.stack", header, createPanel("The fit failed", null, errorAlert));
  }
  const threshold = createThresholdPanel(card, reference, () => livePrediction.updatePrediction());
  const context = {
    card,
    reference,
    getDecision: threshold.getDecision,
    checkAlias: watchAlias(reference, card, signal),
  };
  const livePrediction = createLivePrediction(context);
  const detailPanels = [createClassesPanel(card), createDetailsPanel(card)];
  const panels = h(
    "div.panels",
    createAccuracyPanel(card),
    createFeaturesPanel(card),
    threshold.element ? [threshold.element, h("div.stack", detailPanels)] : detailPanels,
    createScoringPanel(context),
    livePrediction.curlPanel,
  );
  return h("div.stack", header, createCardSummary(card), livePrediction.element, panels);
}

/**
 * Refresh the page when its alias moves, and return a function that rejects if it has moved.
 * Requests use the model id, so that they are not counted as the alias's production traffic.
 */
function watchAlias(reference, card, signal) {
  if (reference === card.id) return async () => {};

  async function checkAlias() {
    const alias = await findAlias(reference);
    if (alias?.model_id === card.id) return;
    const message = alias ? `${reference} now names another model.` : `${reference} was deleted.`;
    if (!signal.aborted) {
      showToast(message);
      refreshPage();
    }
    throw new Error(message);
  }

  startPolling(signal, ALIAS_POLL_INTERVAL_MS, () =>
    document.hidden ? false : checkAlias().catch(() => false),
  );
  return checkAlias;
}

function createHeader(card, aliases, { runTask }) {
  const metadata = h(
    "p.row.muted.metadata",
    createAliasChips(card, aliases),
    h("span", "Predicts ", h("b", renderName(card.target))),
    h("span", formatTimestamp(card.created_at)),
    h("code", card.id),
  );
  const buttons = [
    card.status === "ready" && [
      createButton("Set alias", () => runTask("Working", () => openSetAliasDialog(card))),
      createButton("Rename", () => openRenameDialog(card)),
      createButton("Export", () => openExportDialog(card)),
    ],
    card.status === "fitting"
      ? createButton("Stop", () => openStopFitDialog(card))
      : createButton("Delete", () => openDeleteModelDialog(card)),
  ];
  const title = h("div", h("h1", renderName(getModelName(card))), metadata);
  return h("header.title", title, session.isAdmin && h("p.row", buttons));
}

function createProgressPanel(card, signal) {
  const progressBar = h("progress", { "aria-label": "Progress of the fit" });
  const [progressText, errorContainer] = [h("p.large"), h("div")];

  function showProgress({ progress }) {
    progressBar.value = progress;
    progressText.textContent = formatPercent(progress);
    setChildren(errorContainer);
  }

  async function pollFit() {
    try {
      const latestCard = await findModel(card.id);
      if (latestCard?.status === "fitting") return showProgress(latestCard);
      if (!signal.aborted) refreshPage();
      return true;
    } catch (error) {
      if (!errorContainer.hasChildNodes()) setChildren(errorContainer, createErrorAlert(error));
    }
  }

  showProgress(card);
  startPolling(signal, FIT_POLL_INTERVAL_MS, pollFit);
  const size = `${formatCount(card.rows, "row")} and ${formatCount(card.features.length, "feature")}`;
  const subtitle = `${size}, with ${card.method}. The fit goes on if you leave this page.`;
  return createPanel("Fitting", subtitle, progressText, progressBar, errorContainer);
}
