// Calls to the service, with this tab's token.

const TOKEN = "warmgraph.token";

/** Fires "unauthorized", with the problem as its detail, when the service refuses the token. */
export const session = new EventTarget();

/** A refusal from the service, or a failure to reach it: `{title, detail, fix}`. */
export class Problem extends Error {
  constructor(fields) {
    super(fields.detail);
    Object.assign(this, fields);
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** Sends a request. Returns `{text, headers}`, or throws a Problem. `path` is relative. */
export async function request(method, path, { headers = {}, body, signal } = {}) {
  const token = sessionStorage.getItem(TOKEN);
  if (token !== null) headers = { ...headers, Authorization: `Bearer ${asHeader(token)}` };
  let response, text;
  try {
    // With credentials, a 401 would open the browser's own dialog for a Basic password.
    const options = { method, headers, body, signal, credentials: "omit", cache: "no-store" };
    response = await fetch(path, options);
    text = await response.text();
  } catch {
    if (signal?.aborted) throw new Problem({ title: "Stopped", detail: "You stopped it." });
    throw new Problem({
      title: "No answer",
      detail: "The service did not answer.",
      fix: "Check that it is running, and try again.",
    });
  }
  if (response.ok) return { text, headers: response.headers };
  const problem = parseProblem(response, text);
  // A late answer to an earlier token says nothing about the present one.
  if (response.status === 401 && token === sessionStorage.getItem(TOKEN)) {
    session.dispatchEvent(new CustomEvent("unauthorized", { detail: problem }));
  }
  throw problem;
}

export async function get(path) {
  return JSON.parse((await request("GET", path)).text);
}

export async function post(path, message = {}, signal) {
  const headers = { "Content-Type": "application/json" };
  const body = JSON.stringify(message);
  return JSON.parse((await request("POST", path, { headers, body, signal })).text);
}

const ANSWERS = { Accept: "application/sparql-results+json, text/turtle" };

/** Runs a query. `values` fill its `$` variables. */
export async function sparql(query, values = {}) {
  const headers = { ...ANSWERS, "Content-Type": "application/sparql-query" };
  const named = Object.entries(values).map(([name, value]) => [`$${name}`, value]);
  const path = `sparql?${new URLSearchParams(named)}`;
  return parseAnswer(await request("POST", path, { headers, body: query }));
}

export async function namedQuery(name, values) {
  const path = `queries/${encodeURIComponent(name)}?${new URLSearchParams(values)}`;
  return parseAnswer(await request("GET", path, { headers: ANSWERS }));
}

/** Returns a table's rows as objects of plain text, with the service's `warnings` on the list. */
export function plainRows({ results, warnings }) {
  const plain = (row) => Object.entries(row).map(([name, term]) => [name, term.value]);
  const rows = results.bindings.map((row) => Object.fromEntries(plain(row)));
  return Object.assign(rows, { warnings });
}

export const rowsOf = async (name, values = {}) => plainRows(await namedQuery(name, values));

/** Returns SPARQL's JSON results, or `{turtle}` for a graph. */
function parseAnswer({ text, headers }) {
  return headers.get("Content-Type").includes("json") ? JSON.parse(text) : { turtle: text };
}

/** Encodes text as UTF-8 bytes, which is what the service compares a token by. */
function asHeader(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

function parseProblem(response, text) {
  if (response.headers.get("Content-Type")?.startsWith("application/problem+json")) {
    return new Problem(JSON.parse(text));
  }
  const { status } = response;
  return new Problem({ status, title: `HTTP ${status}`, detail: text.slice(0, 300) });
}
