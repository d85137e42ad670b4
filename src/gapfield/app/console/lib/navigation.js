// Navigation, form state in the history, and polling.

const REFRESH_EVENT = "gapfield:refresh";
const filesByKey = new Map();

export const refreshPage = () => dispatchEvent(new Event(REFRESH_EVENT));
export const addRefreshListener = (listener) => addEventListener(REFRESH_EVENT, listener);
export const getModelUrl = (reference) => `#/models/${reference}`;

export function navigateTo(hash) {
  if (location.hash === hash) refreshPage();
  else location.hash = hash;
}

/**
 * Store the state in the history entry, so that Back and a reload restore it and a link resets it.
 * An entry cannot store `file`, which stays in memory and is lost on a reload.
 */
export function saveFormState(formName, { file, ...state }) {
  const fileKey = history.state?.[formName]?.fileKey ?? Math.random();
  filesByKey.set(fileKey, file);
  history.replaceState({ ...history.state, [formName]: { state, fileKey } }, "");
}

export function loadFormState(formName) {
  const { state, fileKey } = history.state?.[formName] ?? {};
  return { ...structuredClone(state), file: filesByKey.get(fileKey) };
}

/** Call `callback` every `intervalMs`, until it resolves to true or `signal` is aborted. */
export function startPolling(signal, intervalMs, callback) {
  setTimeout(async () => {
    if (!signal.aborted && !(await callback())) startPolling(signal, intervalMs, callback);
  }, intervalMs);
}
