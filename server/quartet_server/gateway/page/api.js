// Calls to the gateway that served the page.

import { byId } from "./elements.js";

// Paths are relative, so the page also works under an ingress's prefix.
async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("locked").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The gateway answered with HTTP ${response.status}.`);
}

export const get = async (path) => (await call(path)).json();

// Yields the chunks of a streamed chat completion. An error event, or a stream that breaks off, is thrown.
export async function* chatChunks(body, signal) {
  const options = { method: "POST", headers: { "content-type": "application/json" }, signal };
  const response = await call("v1/chat/completions", { ...options, body: JSON.stringify({ ...body, stream: true }) });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedEvent = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The answer was cut off.");
    const events = (unfinishedEvent + value).split("\n\n");
    unfinishedEvent = events.pop();
    for (const data of events.map((event) => event.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Resolves to a file as a data URL.
export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: () => reject(reader.error),
    });
    reader.readAsDataURL(blob);
  });
}
