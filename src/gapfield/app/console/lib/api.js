// The client of the public API. Paths are relative, to work behind a proxy's path prefix.

import { readJson, requestJson, sendRequest } from "./http.js";

export const getModelPath = (reference) => `models/${encodeURIComponent(reference)}`;
const getAliasPath = (name) => `aliases/${encodeURIComponent(name)}`;

/** Omit empty fields. Lists are encoded as JSON, since column names may contain commas. */
function buildFormData(file, fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (!value || value.length === 0) continue;
    body.append(name, typeof value === "string" ? value : JSON.stringify(value));
  }
  body.append("file", file);
  return body;
}

const postFile = (path, file, fields, onRequest) =>
  requestJson("POST", path, { body: buildFormData(file, fields), onRequest });
const postJson = (path, json) => requestJson("POST", path, { json });

/** Resolve to the model's `card`, and `isExisting` if the service already had the model. */
async function postModel(path, body, onRequest) {
  const request = await sendRequest("POST", path, { body, onRequest });
  return { card: await readJson(request), isExisting: request.status === 200 };
}

function ignoreNotFound(error) {
  if (error.status === 404) return null;
  throw error;
}

export const getAccess = () => requestJson("GET", "access");
export const previewTable = (...upload) => postFile("tables/preview", ...upload);
export const fitModel = (file, fields, onRequest) =>
  postModel("models?wait=false", buildFormData(file, fields), onRequest);

export const listModels = (limit, cursor = "") =>
  requestJson("GET", `models?${new URLSearchParams({ cursor, limit })}`);

export async function listAllModels(cursor) {
  const { models, next } = await listModels(200, cursor);
  return next ? [...models, ...(await listAllModels(next))] : models;
}

export const getModel = (reference) => requestJson("GET", getModelPath(reference));
export const findModel = (reference) => getModel(reference).catch(ignoreNotFound);
export const renameModel = (id, name) => requestJson("PATCH", getModelPath(id), { json: { name } });
export const deleteModel = (id) => requestJson("DELETE", getModelPath(id));
export const stopFit = (id) => requestJson("DELETE", `${getModelPath(id)}?only_fitting=true`);
export const importModel = (body, onRequest) => postModel("models/import", body, onRequest);

/** An explicit `include_rows=true` would fail for a model that was imported without its table. */
export function exportModel(id, includeRows, onRequest) {
  const query = includeRows ? "" : "?include_rows=false";
  return sendRequest("GET", `${getModelPath(id)}/export${query}`, { onRequest });
}

export const predictRecords = (id, json) => postJson(`${getModelPath(id)}/predict`, json);
export const explainRecords = (id, json) => postJson(`${getModelPath(id)}/explain`, json);
export const previewRecords = (id, ...upload) => postFile(`${getModelPath(id)}/preview`, ...upload);
export const measureDrift = (id, ...upload) => postFile(`${getModelPath(id)}/drift`, ...upload);
export const evaluateModel = (id, ...upload) => postFile(`${getModelPath(id)}/evaluate`, ...upload);

export function scoreFile(id, file, fields, onRequest, accept) {
  const body = buildFormData(file, fields);
  return sendRequest("POST", `${getModelPath(id)}/predict`, { body, accept, onRequest });
}

export const listAliases = async () => (await requestJson("GET", "aliases")).aliases;
export const findAlias = (name) => requestJson("GET", getAliasPath(name)).catch(ignoreNotFound);
export const deleteAlias = (name) => requestJson("DELETE", getAliasPath(name));

export function setAlias(name, id, force, expectedId) {
  const json = { model_id: id, force, expected_model_id: expectedId };
  return requestJson("PUT", getAliasPath(name), { json });
}

export async function fetchExampleFile() {
  return new File([(await sendRequest("GET", "console/pumps.csv")).response], "pumps.csv");
}
