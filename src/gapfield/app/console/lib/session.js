// State that lasts until the tab closes: the API key, its scope, records and thresholds.

const API_KEY_ITEM = "gapfield.key";
const getRecordItemName = (reference) => `gapfield.record.${reference}`;
const getThresholdItemName = (reference) => `gapfield.threshold.${reference}`;

export const session = {
  scope: null,

  get isAdmin() {
    return this.scope === "admin";
  },

  get key() {
    return sessionStorage.getItem(API_KEY_ITEM);
  },

  set key(key) {
    this.scope = null;
    if (key) sessionStorage.setItem(API_KEY_ITEM, key);
    else sessionStorage.removeItem(API_KEY_ITEM);
  },

  /** Return the input values for a model id or alias, as a Map by field name. */
  loadRecord(reference) {
    return new Map(JSON.parse(sessionStorage.getItem(getRecordItemName(reference))));
  },

  saveRecord(reference, inputValues) {
    sessionStorage.setItem(getRecordItemName(reference), JSON.stringify([...inputValues]));
  },

  /** Return the `threshold` and its `positive` class for a model id or alias, or null. */
  loadThreshold(reference) {
    return JSON.parse(sessionStorage.getItem(getThresholdItemName(reference)));
  },

  saveThreshold(reference, selection) {
    sessionStorage.setItem(getThresholdItemName(reference), JSON.stringify(selection));
  },

  clear() {
    this.scope = null;
    sessionStorage.clear();
  },
};
