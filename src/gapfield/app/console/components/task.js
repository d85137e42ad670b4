// The progress and errors of asynchronous tasks, on a page or in a dialog.

import { createButton, createForm, generateId, h, setAttributes, setChildren } from "../lib/dom.js";
import { refreshPage } from "../lib/navigation.js";
import { createErrorAlert, showToast } from "./messages.js";

const ABORT_BUTTON_DELAY_MS = 5000;

/** `trackRequest` shows a request's upload progress and, after a delay, a button to abort it. */
export function createProgressIndicator(label) {
  const progressBar = h("progress", { "aria-label": label });
  const abortRequest = () => currentRequest?.abort();
  const abortButton = createButton("Stop waiting", abortRequest, ".small", { hidden: true });
  let currentRequest;

  function trackRequest(request) {
    currentRequest = request;
    request.upload.onprogress = ({ loaded, total }) =>
      setAttributes(progressBar, { value: loaded < total && loaded / total });
    setTimeout(() => (abortButton.hidden = false), ABORT_BUTTON_DELAY_MS);
  }

  const status = h("span.muted", { role: "status" }, `${label}…`);
  const element = h("div.progress", status, progressBar, abortButton);
  return { element, trackRequest, abortRequest };
}

export function createTaskRunner() {
  const element = h("div");
  let isRunning = false;

  /** Call `task(onRequest)`, unless a task is running: a double click must not repeat it. */
  async function runTask(label, task) {
    if (isRunning) return;
    isRunning = true;
    const progress = createProgressIndicator(label);
    setChildren(element, progress.element);
    try {
      await task(progress.trackRequest);
      setChildren(element);
    } catch (error) {
      const retryTask = () => runTask(label, task);
      setChildren(element, createErrorAlert(error, retryTask));
      element.scrollIntoView({ block: "nearest" });
    }
    isRunning = false;
  }

  const clearError = () => isRunning || setChildren(element);

  return { element, runTask, clearError };
}

/** `onSubmit(onRequest)` resolves to the toast's text. Its error is shown above `footer`. */
export function openDialog({
  title,
  content,
  footer,
  submitLabel,
  isDestructive,
  onSubmit,
  onSuccess = refreshPage,
}) {
  const id = generateId();
  const runner = createTaskRunner();
  const submitDialog = () =>
    runner.runTask("Working", async (onRequest) => {
      // The service would complete a request that has been sent, so it cannot be canceled.
      cancelButton.disabled = true;
      const message = await onSubmit(onRequest).finally(() => (cancelButton.disabled = false));
      dialog.close();
      showToast(message);
      onSuccess();
    });
  const cancelButton = createButton("Cancel", () => dialog.close());
  const handleEscape = (event) => cancelButton.disabled && event.preventDefault();
  const buttons = h(
    "p.row.end",
    cancelButton,
    h(isDestructive ? "button.danger" : "button.primary", submitLabel),
  );
  const body = h("div.stack", { oninput: runner.clearError }, content);
  const children = [h("h2", { id }, title), body, runner.element, footer, buttons];
  const dialog = h(
    "dialog",
    { "aria-labelledby": id, oncancel: handleEscape, onclose: () => dialog.remove() },
    createForm("form.stack", submitDialog, children),
  );
  document.querySelector("main").append(dialog);
  dialog.showModal();
}
