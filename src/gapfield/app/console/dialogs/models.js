// Admin actions on a model: open an upload, export, rename, stop and delete.

import { downloadBlob } from "../components/files.js";
import { showToast } from "../components/messages.js";
import { openDialog } from "../components/task.js";
import * as api from "../lib/api.js";
import { createCheckbox, h, labelCheckbox, labelControl, renderName } from "../lib/dom.js";
import { formatModelSummary, getModelName } from "../lib/format.js";
import { getModelUrl, navigateTo } from "../lib/navigation.js";

export function openExportDialog(card) {
  const checkbox = createCheckbox();
  checkbox.checked = true;
  const hint = "Keep it for a backup. Without it, the model predicts but cannot be refitted.";
  const warning = "This model is made of training rows, so the file holds them either way.";
  openDialog({
    title: `Export ${getModelName(card)}`,
    content: [
      labelCheckbox("Include the training table, if the service has it", checkbox),
      h("small", hint),
      card.contains_rows && h("p.warning", warning),
    ],
    submitLabel: "Export",
    onSubmit: (onRequest) =>
      downloadModel(card, checkbox.checked, onRequest).then(() => "Model exported."),
    onSuccess() {},
  });
}

async function downloadModel({ id }, includeRows, onRequest) {
  const request = await api.exportModel(id, includeRows, onRequest);
  const header = request.getResponseHeader("Content-Disposition");
  downloadBlob(request.response, decodeURIComponent(header.split("filename*=UTF-8''").at(-1)));
}

/** Open a fitted or imported model, unless the user has left the page that `signal` belongs to. */
export function showUploadedModel({ card, isExisting }, signal, message) {
  const name = getModelName(card);
  if (!signal.aborted) navigateTo(getModelUrl(card.id));
  if (isExisting) showToast(`This model exists already, and keeps its name: ${name}.`);
  else if (signal.aborted) showToast(`${name} is now under “Models”.`);
  else if (message) showToast(message);
}

export function openRenameDialog(card) {
  const input = h("input", { required: true, value: getModelName(card), autocomplete: "off" });
  openDialog({
    title: "Rename this model",
    content: labelControl("Name", input, "For people only. The id and the aliases stay."),
    submitLabel: "Rename",
    onSubmit: () => api.renameModel(card.id, input.value.trim()).then(() => "Model renamed."),
  });
  input.select();
}

export function openStopFitDialog(card) {
  openDialog({
    title: "Stop this fit?",
    content: h("p", renderName(formatModelSummary(card))),
    submitLabel: "Stop the fit",
    isDestructive: true,
    onSubmit: () => api.stopFit(card.id).then(() => "Fit stopped."),
    onSuccess: () => navigateTo("#/models"),
  });
}

export function openDeleteModelDialog(card) {
  const warning = "This cannot be undone. Its training rows go too, unless another model has them.";
  openDialog({
    title: "Delete this model?",
    content: [h("p", renderName(formatModelSummary(card))), h("p.muted", warning)],
    submitLabel: "Delete",
    isDestructive: true,
    onSubmit: () => api.deleteModel(card.id).then(() => "Model deleted."),
    onSuccess: () => navigateTo("#/models"),
  });
}
