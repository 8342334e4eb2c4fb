// A session on /v1/realtime: its socket, the order of what is sent, and why it ended.

import { realtimeSocket } from "./api.js";
import { toBase64 } from "./encoding.js";
import { ServerLost } from "./notices.js";
import { checkServerNow, server } from "./server.js";

const MAX_UNSENT_BYTES = 2 ** 18; // about four seconds of sound

export class RealtimeSession {
  #socket;
  #sending = Promise.resolve();
  #onEnd;

  // `onEnd` gets an error that says why, unless the session is ended by `close`.
  constructor(modelId, { onEvent, onEnd }) {
    this.#onEnd = onEnd;
    this.#socket = realtimeSocket(modelId);
    let hasOpened = false;
    this.#socket.onopen = () => (hasOpened = true);
    this.#socket.onmessage = ({ data }) => onEvent(JSON.parse(data));
    this.#socket.onclose = ({ reason }) => {
      checkServerNow(); // a browser is not told why a handshake failed, but a check finds a lost server or a bad key
      if (reason) onEnd(new Error(`The call has ended. ${reason}`));
      else if (hasOpened) onEnd(new Error("The call has ended, because its connection was lost."));
      else onEnd(new ServerLost("The call could not be started. The server, or a proxy before it, did not take it."));
    };
  }

  // Takes an event, or a promise of one. Events leave in the order of these calls, though a photo must first be read.
  send(event) {
    this.#sending = Promise.all([event, this.#sending])
      .then(([ready]) => this.#sendNow(ready))
      .catch(this.#onEnd);
  }

  // Adds a turn of `history` to the session's conversation.
  addTurn(turn) {
    this.send(itemOf(turn).then((item) => ({ type: "conversation.item.create", item })));
  }

  // Sound is dropped while the server is frozen, since it would pile up here and be answered long after it was said.
  sendSound(samples) {
    if (server.state === "down" && this.#socket.bufferedAmount > MAX_UNSENT_BYTES) return;
    this.send({ type: "input_audio_buffer.append", audio: toBase64(samples) });
  }

  close() {
    this.#socket.onmessage = null;
    this.#socket.onclose = null;
    this.#socket.close(1000);
  }

  #sendNow(event) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  }
}

async function itemOf({ role, text, files }) {
  const photos = files.map(async (file) => ({ type: "input_image", image_url: await file.dataUrl() }));
  const texts = text ? [{ type: role === "user" ? "input_text" : "output_text", text }] : [];
  return { type: "message", role, content: [...(await Promise.all(photos)), ...texts] };
}
