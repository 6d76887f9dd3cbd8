// Talks to the server that served this page.

export const ROOT = new URL("..", import.meta.url); // with whatever prefix a proxy has added
const KEY_ITEM = `lorikeet-key ${ROOT.pathname}`;
const GET_TIMEOUT_MS = 60_000; // so that a connection that was silently dropped is given up

export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

let key = "";
try {
  key = sessionStorage.getItem(KEY_ITEM) ?? "";
} catch {
  // A browser that blocks storage asks for the key after every reload.
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY_ITEM, value);
  } catch {
    // As above.
  }
}

/** The base model that the page is about. It stays empty on a server that has only one. */
export let base = new URLSearchParams(location.search).get("model") ?? "";

export function setBase(name) {
  base = name;
}

/** A path with its query, which also names the base model. */
export function onBase(path, query = {}) {
  const search = String(new URLSearchParams({ ...query, ...(base && { model: base }) }));
  return search ? `${path}?${search}` : path;
}

export const addressOf = (path) => new URL(path, ROOT).href;

const get = (path, bearer) => call(path, { cache: "no-store", signal: AbortSignal.timeout(GET_TIMEOUT_MS) }, bearer);

export async function getJson(path, bearer = key) {
  const response = await get(path, bearer);
  return response.json().catch(() => {
    throw new ServerError("The server's reply was cut off, or came from something else at its address.");
  });
}

/** Only a 503 means no: a proxy may keep the probes to itself, and the next call reports any other trouble. */
export const isReady = () => get("ready").then(() => true, (error) => error.status !== 503);

/** Yields the choice of each chunk of an OpenAI stream: one for each token. */
export async function* streamChoices({ path, headers, body }, signal) {
  const response = await call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const event = JSON.parse(data);
    if (event.error) throw new ServerError(messageIn(event));
    yield* event.choices;
  }
  throw new ServerError("The connection broke before the answer was complete.");
}

/** Sends files as multipart parts, and returns the reply. Unlike `fetch`, XMLHttpRequest reports progress. */
export function putFiles(path, files, bearer, onProgress, signal) {
  const body = new FormData();
  for (const file of files) body.append("files", file, file.name);
  const request = new XMLHttpRequest();
  request.open("PUT", addressOf(path));
  request.responseType = "json";
  if (bearer || key) request.setRequestHeader("Authorization", `Bearer ${bearer || key}`);
  request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
  signal.addEventListener("abort", () => request.abort());
  return new Promise((resolve, reject) => {
    request.onloadend = () => {
      const { status, response } = request;
      if (status === 200 && response) return resolve(response);
      const fallback = status ? `The server answered ${status}` : "The upload was cut off. Send it again.";
      reject(new ServerError(messageIn(response) ?? fallback, status));
    };
    request.send(body);
  });
}

async function call(path, options, bearer = key) {
  const headers = { ...options.headers, ...(bearer && { Authorization: `Bearer ${bearer}` }) };
  const response = await fetch(addressOf(path), { ...options, headers }).catch(() => {
    throw new ServerError("The server can't be reached. Check that it is running.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is often a page
  const message = messageIn(body) ?? `The server answered ${response.status} ${response.statusText}`.trim();
  throw new ServerError(message, response.status);
}

const messageIn = (body) => body?.error?.message ?? body?.error;

/** Ends where the connection does, whether it was closed or broke. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
