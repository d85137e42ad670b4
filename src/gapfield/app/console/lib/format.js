// Display formats of numbers, timestamps, names and ids.

const LOCALE = "en";

export const FEATURE_KIND_LABELS = {
  numeric: "Numbers",
  categorical: "Categories",
  text: "Text",
  datetime: "Dates",
};

/** Only an exact 0 or 1 is formatted as 0% or 100%. */
export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.005) return "<1%";
  if (fraction < 1 && fraction >= 0.995) return ">99%";
  return `${Math.round(fraction * 100)}%`;
}

/** A score below 1 is never rounded up to 1. */
export const formatScore = (score) => (score < 1 && score >= 0.9995 ? ">0.999" : score?.toFixed(3));

export function formatSigned(number, digitCount) {
  const precision = { minimumFractionDigits: digitCount, maximumFractionDigits: digitCount };
  const text = number.toLocaleString(LOCALE, { signDisplay: "exceptZero", ...precision });
  return text.replace("-", "−");
}

export const formatInteger = (number) => number.toLocaleString(LOCALE);
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatInteger(count)} ${count === 1 ? singular : plural}`;

export const formatTimestamp = (timestamp) =>
  new Date(timestamp).toLocaleString(LOCALE, { dateStyle: "medium", timeStyle: "short" });

/** Keep `endLength` characters at both ends, since ids and names often share a prefix or suffix. */
export function truncateMiddle(text, endLength) {
  const characters = [...text];
  const excessLength = characters.length - 2 * endLength;
  if (excessLength > 1) characters.splice(endLength, excessLength, "…");
  return characters.join("");
}

export const truncateId = (id) => truncateMiddle(id, 6);

export const getModelName = ({ name, target }) => name ?? target;

/** Refits of one file have the same name, so this adds the fields that distinguish them. */
export const formatModelSummary = (card) =>
  [getModelName(card), card.method, formatTimestamp(card.created_at), truncateId(card.id)].join(
    " · ",
  );
