// HTTP requests. They use XMLHttpRequest, since fetch does not report upload progress.

import { refreshPage } from "./navigation.js";
import { session } from "./session.js";

const REQUEST_TIMEOUT_MS = 30_000;
const TRANSPORT_ERRORS = {
  abort: "The request timed out or was canceled.",
  error:
    "The request failed with a network error. Check that the service is running and, if the " +
    "uploaded file was modified after you chose it, choose it again.",
};

/** An `application/problem+json` response, or a transport error with `status` 0. */
export class ApiError extends Error {
  constructor({ status, detail, code, parameter, errors = [] }) {
    super(detail);
    Object.assign(this, { status, code, parameter, errors });
  }

  get isRetryable() {
    return this.status === 0 || this.status === 408 || this.status >= 500;
  }
}

/**
 * Resolve to the completed XMLHttpRequest, whose `response` is a Blob, or reject with an `ApiError`.
 * `onRequest` receives the request before it is sent and may abort it. It disables the timeout.
 */
export async function sendRequest(method, path, { json, body, accept, onRequest } = {}) {
  const request = new XMLHttpRequest();
  request.open(method, path);
  request.responseType = "blob";
  request.setRequestHeader("Accept", accept ?? "application/json");
  if (json) request.setRequestHeader("Content-Type", "application/json");
  if (session.key) request.setRequestHeader("Authorization", `Bearer ${toByteString(session.key)}`);
  onRequest?.(request);
  const timer = onRequest ? null : setTimeout(() => request.abort(), REQUEST_TIMEOUT_MS);
  const eventType = await new Promise((resolve) => {
    request.onload = request.onerror = request.onabort = ({ type }) => resolve(type);
    request.send(json ? JSON.stringify(json) : body);
  });
  clearTimeout(timer);
  if (eventType !== "load") throw new ApiError({ status: 0, detail: TRANSPORT_ERRORS[eventType] });
  if (request.status < 300) return request;
  if (request.status === 401 && session.scope) {
    session.scope = null; // the key was revoked, so prompt for another
    refreshPage();
  }
  throw await parseError(request);
}

export const requestJson = (...args) => sendRequest(...args).then(readJson);

export async function readJson(request) {
  const text = await request.response.text();
  return text && JSON.parse(text, reviveLargeInteger);
}

const toByteString = (text) => String.fromCharCode(...new TextEncoder().encode(text));

/** Keep an integer above 2^53 as a string, since a Number would lose its last digits. */
function reviveLargeInteger(_, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded && /^-?\d+$/.test(context?.source) ? context.source : value;
}

async function parseError({ status, response }) {
  if (response?.type === "application/problem+json") {
    return new ApiError(JSON.parse(await response.text()));
  }
  return new ApiError({ status, detail: `The request failed with HTTP status ${status}.` });
}

/**
 * Wrap `send` so that at most one request is in flight, and a slow model builds no queue. Only the
 * result for the latest argument reaches `onResponse` or `onError`.
 */
export function coalesceRequests(send, onResponse, onError) {
  let latestCall;
  let isInFlight = false;
  return async (argument) => {
    latestCall = { argument };
    if (isInFlight) return;
    isInFlight = true;
    let sentCall, result;
    while (sentCall !== latestCall) {
      sentCall = latestCall;
      [result] = await Promise.allSettled([send(sentCall.argument)]);
    }
    isInFlight = false;
    if (result.status === "fulfilled") onResponse(result.value);
    else onError(result.reason);
  };
}

/** Format a request for a POSIX shell. An environment variable replaces the API key. */
export function formatCurlCommand(path, json) {
  const quoteArgument = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoteArgument(new URL(path, document.baseURI).href)}`,
    ...(session.key ? ['-H "Authorization: Bearer $GAPFIELD_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoteArgument(JSON.stringify(json))}`,
  ].join(" \\\n  ");
}
