// The router: renders the page for the URL fragment, once the service has accepted the API key.

import { createErrorAlert } from "./components/messages.js";
import { getAccess } from "./lib/api.js";
import { createButton, h, setChildren } from "./lib/dom.js";
import { addRefreshListener, refreshPage } from "./lib/navigation.js";
import { session } from "./lib/session.js";
import { createApiKeyPage } from "./pages/api-key.js";
import { createFitPage } from "./pages/fit.js";
import { createModelPage } from "./pages/model.js";
import { createModelListPage } from "./pages/models.js";

const main = document.querySelector("main");
let pageController, renderedHash;

async function renderPage() {
  const isFirstRender = !pageController;
  pageController?.abort();
  const { signal } = (pageController = new AbortController());
  main.ariaBusy = true;
  const page = await createPage(signal).catch(createErrorPage);
  if (signal.aborted) return;
  main.ariaBusy = false;
  setChildren(main, page);
  setChildren(document.querySelector("nav"), createNavigationItems());
  const heading = main.querySelector("h1");
  document.title = `${heading.textContent} · gapfield`;
  heading.tabIndex = -1;
  if (location.hash !== renderedHash) scrollTo(0, 0);
  renderedHash = location.hash;
  const focusTarget = main.querySelector("[data-focus]") ?? (isFirstRender ? null : heading);
  focusTarget?.focus({ preventScroll: true });
}

async function createPage(signal) {
  session.scope ??= (await getAccess()).scope;
  const [, section, reference] = location.hash.split("/");
  if (section === "models" && reference) return createModelPage(reference, signal);
  if (section === "models" || !session.isAdmin) return createModelListPage(signal);
  return createFitPage(signal);
}

function createErrorPage(error) {
  if (error.status === 401) return createApiKeyPage();
  const listLink = h("a.button", { href: "#/models" }, "All models");
  return h(
    "div.narrow.stack",
    h("h1", error.status === 404 ? "Not found" : "This page failed to load"),
    createErrorAlert(error),
    h("p.row", createButton("Try again", refreshPage), listLink),
  );
}

function createNavigationItems() {
  const isModelSection = location.hash.startsWith("#/models") || !session.isAdmin;
  const createLink = (text, href, isCurrent) =>
    h("a", { href, "aria-current": isCurrent && "page" }, text);
  const signOut = () => {
    session.clear();
    refreshPage();
  };
  return [
    session.isAdmin && createLink("New model", "#/", !isModelSection),
    session.scope && createLink("Models", "#/models", isModelSection),
    createLink("API", "docs"),
    session.scope && session.key && createButton(`Forget ${session.scope} key`, signOut, ".small"),
  ];
}

addEventListener("hashchange", renderPage);
// By default, the browser navigates to a file that is dropped outside the drop zone.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
addRefreshListener(renderPage);
renderPage();
