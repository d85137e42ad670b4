// Prompts for an API key after a 401 response.

import { createErrorAlert } from "../components/messages.js";
import { createForm, h, labelControl } from "../lib/dom.js";
import { refreshPage } from "../lib/navigation.js";
import { session } from "../lib/session.js";

export function createApiKeyPage() {
  const isKeyRejected = Boolean(session.key);
  session.key = null;
  const input = h("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    "data-focus": true,
  });
  const submitKey = () => {
    session.key = input.value.trim();
    refreshPage();
  };
  return createForm(
    "form.panel.narrow",
    submitKey,
    h("h1", "This service needs a key"),
    h("p.muted", "An admin key fits and manages models. A predict key reads cards and predicts."),
    labelControl("Key", input, "Kept in this tab only, until you close it."),
    isKeyRejected && createErrorAlert({ message: "The API key is invalid." }),
    h("button.primary", "Continue"),
  );
}
