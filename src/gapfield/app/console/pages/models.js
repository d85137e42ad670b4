// The page that lists all models and aliases.

import { createFileInput } from "../components/files.js";
import { createTaskRunner } from "../components/task.js";
import {
  createAliasChip,
  createAliasChips,
  fetchAliasCards,
  getRollbackIds,
  openDeleteAliasDialog,
  openMoveAliasDialog,
  openRollbackDialog,
  openSetAliasDialog,
} from "../dialogs/aliases.js";
import {
  openDeleteModelDialog,
  openExportDialog,
  openRenameDialog,
  openStopFitDialog,
  showUploadedModel,
} from "../dialogs/models.js";
import { findModel, importModel, listAliases, listModels } from "../lib/api.js";
import {
  bindControl,
  createButton,
  createPanel,
  createTableHead,
  h,
  renderName,
  setChildren,
} from "../lib/dom.js";
import {
  formatCount,
  formatPercent,
  formatTimestamp,
  getModelName,
  truncateId,
} from "../lib/format.js";
import { getModelUrl, loadFormState, saveFormState, startPolling } from "../lib/navigation.js";
import { session } from "../lib/session.js";

const PAGE_SIZE = 25;
const MAX_PAGE_SIZE = 200;
const POLL_INTERVAL_MS = 1000;

export async function createModelListPage(signal) {
  const state = { count: PAGE_SIZE, query: "", ...loadFormState("models") };
  const [page, aliases] = await Promise.all([listNewestModels(state.count), listAliases()]);
  const aliasCards = await fetchAliasCards(aliases, page.models);
  const runner = createTaskRunner();
  const importFile = (file) =>
    runner.runTask("Importing", async (onRequest) => {
      showUploadedModel(await importModel(file, onRequest), signal, "Model imported.");
    });
  const buttons = h(
    "p.row",
    h("label.button", createFileInput(importFile), "Import a model"),
    h("a.button.primary", { href: "#/" }, "New model"),
  );
  const context = { aliases, runner, signal };
  return h(
    "div.stack",
    h("header.title", h("h1", "Models"), session.isAdmin && buttons),
    runner.element,
    aliases.length > 0 && createAliasPanel(aliases, aliasCards, runner),
    page.models.length > 0 ? createModelPanel(page, state, context) : createEmptyState(),
  );
}

async function listNewestModels(count, cursor) {
  const page = await listModels(PAGE_SIZE, cursor);
  if (count <= PAGE_SIZE || !page.next) return page;
  const { models, next } = await listNewestModels(count - PAGE_SIZE, page.next);
  return { models: [...page.models, ...models], next };
}

function createEmptyState() {
  const hint = session.isAdmin
    ? "Fit a table, or import a model from another deployment."
    : "Fitting one takes an admin key.";
  return h("div.empty", h("h2", "No models yet"), h("p.muted", hint));
}

/** A button's accessible name includes `rowName`, for screen readers. */
function createActionCell(rowName, { runTask }, actions) {
  const createActionButton = ([text, action]) =>
    createButton(text, () => runTask("Working", action), ".small", {
      "aria-label": `${text} ${rowName}`,
    });
  const enabledActions = Object.entries(actions).filter(([, action]) => action && session.isAdmin);
  return h("td.actions", enabledActions.map(createActionButton));
}

const createActionTable = (headings, body) =>
  h("table.responsive", createTableHead(...headings, h("span.visually-hidden", "Actions")), body);

const createModelLink = (card, ...chips) => [
  h("p.row", h("a", { href: getModelUrl(card.id) }, renderName(getModelName(card))), chips),
  h("small", "Predicts ", renderName(card.target), " · ", h("code", truncateId(card.id))),
];

function createAliasPanel(aliases, aliasCards, runner) {
  const renderRow = (alias) =>
    h(
      "tr",
      h("th", { scope: "row" }, createAliasChip(alias)),
      h("td", createModelLink(aliasCards.get(alias.name))),
      h("td.muted", formatTimestamp(alias.updated_at)),
      createActionCell(alias.name, runner, {
        Move: () => openMoveAliasDialog(alias),
        "Roll back": getRollbackIds(alias).length > 0 && (() => openRollbackDialog(alias)),
        Delete: () => openDeleteAliasDialog(alias),
      }),
    );
  const subtitle =
    "Names that callers use in place of an id, so that you can roll a model out or back.";
  const table = createActionTable(["Alias", "Model", "Set"], h("tbody", aliases.map(renderRow)));
  return createPanel("Aliases", subtitle, table);
}

/** `state` holds the row `count` and the search `query`, which persist when the page refreshes. */
function createModelPanel({ models: cards, next: cursor }, state, context) {
  const [body, status] = [h("tbody"), h("small", { role: "status" })];
  const label = "Search by name, target or id";
  const searchInput = h("input", { type: "search", placeholder: label, "aria-label": label });
  const moreButton = createButton("Show older models", showNextPage);
  const runner = createTaskRunner();

  function renderRows() {
    const query = state.query.trim().toLowerCase();
    const matches = cards.filter(({ name, target, id }) =>
      [name, target, id].some((text) => text?.toLowerCase().includes(query)),
    );
    const rows = matches.slice(0, state.count).map((card) => createModelRow(card, context));
    setChildren(body, rows);
    setChildren(status, query && !cursor && `${formatCount(matches.length, "model")} found`);
    moreButton.hidden = !cursor && rows.length === matches.length;
  }

  /** A search needs every card, since the service has no filter. */
  async function loadCards() {
    while (cursor && (state.query || cards.length < state.count)) {
      const page = await listModels(state.query ? MAX_PAGE_SIZE : PAGE_SIZE, cursor);
      cards.push(...page.models);
      cursor = page.next;
    }
    renderRows();
  }

  function updateList() {
    renderRows();
    return cursor && runner.runTask("Loading", loadCards);
  }

  async function showNextPage() {
    const firstNewIndex = body.childElementCount;
    state.count = firstNewIndex + PAGE_SIZE;
    saveFormState("models", state);
    await updateList();
    body.children[firstNewIndex]?.querySelector("a").focus();
  }

  bindControl(searchInput, state, "query").addEventListener("input", () => {
    saveFormState("models", state);
    updateList();
  });
  if (state.query) updateList();
  else renderRows();
  const table = createActionTable(["Model", "Accuracy", "Method", "Table", "Fitted"], body);
  const children = [searchInput, table, runner.element, status, moreButton];
  return createPanel("All models", "Newest first.", children);
}

function createModelRow(card, context) {
  const { aliases, runner, signal } = context;
  const [isReady, isFitting] = [card.status === "ready", card.status === "fitting"];
  const statusChip = h(`span.chip.${card.status}`, card.status);
  const accuracy = card.validation
    ? [h("b", formatPercent(card.validation.accuracy)), " right"]
    : "–";
  const row = h(
    "tr",
    h("th", { scope: "row" }, createModelLink(card, createAliasChips(card, aliases))),
    h("td", isReady ? accuracy : statusChip),
    h("td", card.method),
    h("td", `${formatCount(card.rows, "row")}, ${formatCount(card.features.length, "feature")}`),
    h("td.muted", formatTimestamp(card.created_at)),
    createActionCell(getModelName(card), runner, {
      Alias: isReady && (() => openSetAliasDialog(card)),
      Rename: isReady && (() => openRenameDialog(card)),
      Export: isReady && (() => openExportDialog(card)),
      Stop: isFitting && (() => openStopFitDialog(card)),
      Delete: !isFitting && (() => openDeleteModelDialog(card)),
    }),
  );

  async function pollFit() {
    const latestCard = await findModel(card.id).catch(() => card);
    if (latestCard?.status !== "fitting") {
      row.replaceWith(...(latestCard ? [createModelRow(latestCard, context)] : []));
      return true;
    }
    statusChip.textContent = `fitting, ${formatPercent(latestCard.progress)}`;
  }

  if (isFitting) startPolling(signal, POLL_INTERVAL_MS, pollFit);
  return row;
}
