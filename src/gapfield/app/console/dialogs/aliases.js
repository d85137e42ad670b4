// Alias chips, and the dialogs that set, move and delete aliases. A dialog refetches its alias.

import { openDialog } from "../components/task.js";
import * as api from "../lib/api.js";
import {
  createCheckbox,
  createSelect,
  generateId,
  h,
  labelCheckbox,
  labelControl,
  setChildren,
} from "../lib/dom.js";
import { formatModelSummary, getModelName } from "../lib/format.js";
import { getModelUrl } from "../lib/navigation.js";
import { createComparison } from "./comparison.js";

export const createAliasChip = ({ name }) => h("a.chip", { href: getModelUrl(name) }, name);

export const createAliasChips = (card, aliases) =>
  aliases.filter(({ model_id: id }) => id === card.id).map(createAliasChip);

/** Resolve to a Map of model cards by alias name. `cachedCards` are not fetched again. */
export async function fetchAliasCards(aliases, cachedCards = []) {
  const getCard = (id) => cachedCards.find((card) => card.id === id) ?? api.getModel(id);
  const fetchEntry = async ({ name, model_id: id }) => [name, await getCard(id)];
  return new Map(await Promise.all(aliases.map(fetchEntry)));
}

/**
 * Return the model ids that a rollback may restore, latest first. As in an undo stack, a move to
 * an earlier model discards the later ones, so a second rollback goes further back.
 */
export function getRollbackIds({ model_id: currentId, previous }) {
  const stack = [];
  for (const id of [...previous.toReversed(), currentId]) {
    if (stack.includes(id)) stack.length = stack.indexOf(id);
    stack.push(id);
  }
  return stack.slice(0, -1).reverse();
}

export function openDeleteAliasDialog({ name }) {
  openDialog({
    title: `Delete the alias ${name}?`,
    content: h("p.muted", "Calls that use this name will fail. The model stays."),
    submitLabel: "Delete",
    isDestructive: true,
    onSubmit: () => api.deleteAlias(name).then(() => "Alias deleted."),
  });
}

export async function openSetAliasDialog(card) {
  const cards = await fetchAliasCards(await api.listAliases(), [card]);
  const options = [...cards.keys()].map((name) => h("option", name));
  const datalist = h("datalist", { id: generateId() }, options);
  const input = h("input", { required: true, list: datalist.id, autocapitalize: "off" });
  const hint = "Such as production. An alias that exists moves to this model.";
  const getMove = () => {
    const name = input.value.trim();
    return { name, currentCard: cards.get(name), nextCard: card };
  };
  const control = [labelControl("Alias", input, hint), datalist];
  openAliasDialog(`Give ${getModelName(card)} an alias`, control, "Set alias", getMove);
}

export async function openMoveAliasDialog({ name }) {
  const [currentCard, allCards] = await Promise.all([api.getModel(name), api.listAllModels()]);
  const cards = allCards.filter(({ id, status }) => status === "ready" && id !== currentCard.id);
  if (!cards.length) throw new Error(`Cannot move alias '${name}': no other model is ready.`);
  const select = createModelSelect(cards);
  const getMove = () => ({ name, currentCard, nextCard: cards[select.selectedIndex] });
  openAliasDialog(`Move ${name}`, labelControl("To the model", select), "Move", getMove);
}

export async function openRollbackDialog({ name }) {
  const [currentCard, alias] = await Promise.all([api.getModel(name), api.findAlias(name)]);
  const previousCards = await Promise.all(getRollbackIds(alias).map(api.findModel));
  const cards = previousCards.filter((card) => card?.status === "ready");
  if (!cards.length) throw new Error(`Cannot roll back alias '${name}': no previous model exists.`);
  const select = createModelSelect(cards);
  const getMove = () => ({ name, currentCard, nextCard: cards[select.selectedIndex] });
  const control = labelControl("To the earlier model", select, "The latest comes first.");
  openAliasDialog(`Roll ${name} back`, control, "Roll back", getMove);
}

const createModelSelect = (cards) =>
  createSelect(cards.map((card) => [card.id, formatModelSummary(card)]));

const formatStaleMessage = (name) =>
  `The alias '${name}' has changed since this dialog opened, so it was not moved. ` +
  "Cancel, and open the dialog again to see its current model.";

/** The force checkbox appears only after the service has reported the incompatibility. */
function openAliasDialog(title, control, submitLabel, getMove) {
  const forceCheckbox = createCheckbox();
  const forceControl = labelCheckbox(
    "Force the move, although it may break callers",
    forceCheckbox,
  );
  const comparison = h("div.stack");
  // Either model may have columns that the other lacks.
  const fileState = { acceptUnknown: true };

  function updateComparison() {
    const { currentCard, nextCard } = getMove();
    forceCheckbox.checked = false;
    forceControl.hidden = true;
    const isChanged = currentCard && currentCard.id !== nextCard.id;
    setChildren(comparison, isChanged && createComparison(currentCard, nextCard, fileState));
  }

  async function moveAlias() {
    const { name, currentCard, nextCard } = getMove();
    // The service validates any other name, but these would change the request's path.
    if (/^\.{0,2}$|\//.test(name)) {
      throw new Error(
        `Invalid alias name '${name}': expected 1 to 64 letters, digits, '.', '_' and '-' that ` +
          "start with a letter or digit.",
      );
    }
    // `expected_model_id` cannot express that the alias must not exist.
    const newAlias = !currentCard && (await api.findAlias(name));
    if (newAlias && newAlias.model_id !== nextCard.id) throw new Error(formatStaleMessage(name));
    try {
      await api.setAlias(name, nextCard.id, forceCheckbox.checked, currentCard?.id);
    } catch (error) {
      forceControl.hidden = error.parameter !== "force";
      if (error.parameter === "expected_model_id") throw new Error(formatStaleMessage(name));
      throw error;
    }
    return `${name} now names ${getModelName(nextCard)}.`;
  }

  updateComparison();
  const content = [h("div", { oninput: updateComparison }, control), comparison];
  openDialog({ title, content, footer: forceControl, submitLabel, onSubmit: moveAlias });
}
