// Lists that render a subset of thousands of items. `renderItem` returns a child of `body`.

import { createButton, createTableHead, h, renderName, setChildren } from "../lib/dom.js";
import { formatInteger } from "../lib/format.js";

const PAGE_SIZE = 50;

/** A paginated list with a filter on the items' `name`. `container` is or contains `body`. */
export function createSearchableList({
  renderItem,
  body,
  container = body,
  pluralName,
  initialCount = 12,
}) {
  const searchInput = h("input", { type: "search" });
  const status = h("small", { role: "status" });
  const moreButton = createButton("Show more", showNextPage, ".small", {
    "aria-label": `Show more ${pluralName}`,
  });
  const footer = h("p.row", moreButton, status);
  const pinnedNames = new Set();
  let items = [];
  let limit = initialCount;

  function renderList() {
    const query = searchInput.value;
    const matches = items.filter(({ name }) => name.toLowerCase().includes(query.toLowerCase()));
    matches.sort((a, b) => (b.name === query) - (a.name === query));
    const rows = matches
      .filter(({ name }, index) => index < limit || pinnedNames.has(name))
      .map(renderItem);
    // Reinserting a row would remove its focus.
    const isChanged =
      rows.length !== body.childElementCount ||
      rows.some((row, index) => row !== body.children[index]);
    if (isChanged) setChildren(body, rows);
    status.textContent = `${formatInteger(rows.length)} of ${formatInteger(matches.length)} shown`;
    moreButton.hidden = rows.length === matches.length;
  }

  function setItems(newItems) {
    items = newItems;
    searchInput.placeholder =
      searchInput.ariaLabel = `Search ${formatInteger(items.length)} ${pluralName}`;
    searchInput.hidden = footer.hidden = items.length <= initialCount;
    if (searchInput.hidden) searchInput.value = "";
    renderList();
  }

  /** Exempt the items with these names from pagination. */
  function pinItems(names) {
    for (const name of names) pinnedNames.add(name);
    renderList();
  }

  function clearSearch() {
    searchInput.value = "";
    renderList();
  }

  function showNextPage() {
    limit += PAGE_SIZE;
    renderList();
    const firstNewRow = body.children[limit - PAGE_SIZE];
    firstNewRow.tabIndex = -1;
    firstNewRow.focus();
  }

  searchInput.oninput = () => {
    limit = initialCount;
    renderList();
  };
  // Enter would submit an enclosing form.
  searchInput.addEventListener("keydown", (event) => {
    if (event.key === "Enter") event.preventDefault();
  });
  const element = h("div.stack", searchInput, container, footer);
  return { element, setItems, pinItems, clearSearch };
}

/** A list with a toggle for the items after `initialCount`. `formatToggle` returns its label. */
export function createCollapsibleList({
  renderItem,
  body,
  initialCount,
  formatToggle = (hiddenItems) => `and ${formatInteger(hiddenItems.length)} more`,
}) {
  let items = [];
  let isExpanded = false;
  const toggleButton = createButton(null, toggleList, ".link.more", { hidden: true });

  function toggleList() {
    isExpanded = !isExpanded;
    setItems(items);
  }

  function setItems(newItems) {
    items = newItems;
    setChildren(body, (isExpanded ? items : items.slice(0, initialCount)).map(renderItem));
    toggleButton.hidden = items.length <= initialCount;
    toggleButton.textContent = isExpanded ? "Show fewer" : formatToggle(items.slice(initialCount));
    toggleButton.ariaExpanded = isExpanded;
    body.classList.toggle("expanded", isExpanded);
  }

  return { element: [body, toggleButton], setItems };
}

/** Set the items of `list` once, and return its element. */
export function renderStaticList(items, list) {
  list.setItems(items);
  return list.element;
}

/** A table with one row per item. The item's `name` is the row header. */
export function createSearchableTable(items, headings, renderCells, pluralName) {
  const renderItem = (item) =>
    h("tr", h("th", { scope: "row" }, renderName(item.name)), renderCells(item));
  const body = h("tbody");
  const container = h("table.compact", createTableHead(...headings), body);
  const list = createSearchableList({ renderItem, body, container, pluralName, initialCount: 8 });
  return renderStaticList(items, list);
}
