// Calls to the gateway that served the page. Paths are relative, so the page also works under an ingress's prefix.

import { toBase64 } from "./encoding.js";
import { currentKey, keyWasRefused } from "./key.js";
import { KeyRefused, ServerLost } from "./notices.js";

const PROXY_FAILURES = [502, 503, 504];
const SUBPROTOCOL_CHARACTERS = /^[\w!#$%&'*+.^`|~-]+$/;
const UNREACHABLE = "The server could not be reached.";
const BROKEN = "The connection to the server was lost.";

// Browsers report every failure of the network as a TypeError, each in its own words.
const lostIfNetwork = (message) => (error) => {
  throw error instanceof TypeError ? new ServerLost(message) : error;
};

async function request(path, options) {
  const key = currentKey();
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(lostIfNetwork(UNREACHABLE));
  if (response.ok) return response;
  if (response.status === 401) {
    keyWasRefused(key);
    throw new KeyRefused("The server needs a valid API key.");
  }
  const body = await response.json().catch(() => null);
  if (body?.error?.message) throw new Error(body.error.message);
  if (PROXY_FAILURES.includes(response.status)) throw new ServerLost(UNREACHABLE);
  throw new Error(`The server answered with HTTP ${response.status}.`);
}

const requestJson = async (path, options) => (await request(path, options)).json().catch(lostIfNetwork(BROKEN));

export const get = (path, signal) => requestJson(path, { signal });

// Resolves to the words in a recording.
export async function transcribe(model, file, signal) {
  const body = new FormData();
  body.set("model", model);
  body.set("file", file);
  const { text } = await requestJson("v1/audio/transcriptions", { method: "POST", body, signal });
  return text.trim();
}

// Yields the chunks of a streamed chat completion. An error event, or a stream that breaks off, is thrown.
export async function* chatChunks(fields, signal) {
  const headers = { "content-type": "application/json" };
  const body = JSON.stringify({ ...fields, stream: true });
  const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { done, value } = await reader.read().catch(lostIfNetwork(BROKEN));
    signal.throwIfAborted(); // what had arrived before the abort can still be read
    if (done) throw new ServerLost(BROKEN);
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Opens a Realtime session. A browser cannot set a WebSocket's headers, so the key travels as a subprotocol.
export function realtimeSocket(model) {
  const url = new URL("v1/realtime", document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  url.searchParams.set("model", model);
  const key = currentKey();
  return new WebSocket(url, key ? ["realtime", keySubprotocol(key)] : ["realtime"]);
}

function keySubprotocol(key) {
  if (SUBPROTOCOL_CHARACTERS.test(key)) return `openai-insecure-api-key.${key}`;
  const base64 = toBase64(new TextEncoder().encode(key));
  return `quartet-api-key.${base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`;
}
