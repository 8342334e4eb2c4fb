// Recording one question.

import { changed } from "./changes.js";
import { attach } from "./draft.js";
import { wavFile } from "./encoding.js";
import { Microphone } from "./microphone.js";
import { showError, showNotice } from "./notices.js";

const MAX_MINUTES = 5; // so that a forgotten microphone does not stay on

export class Recording {
  #chunks = [];

  constructor() {
    this.microphone = new Microphone({
      onSound: (samples) => this.#add(samples),
      onLost: (error) => {
        this.finish();
        showError(error);
      },
    });
  }

  get isActive() {
    return this.microphone.state !== "off";
  }

  // Switches the microphone off, and attaches what it heard to the draft. Returns whether there was anything.
  finish() {
    const chunks = this.#chunks;
    this.discard();
    if (chunks.length) attach([wavFile(chunks, "recording.wav")]);
    changed();
    return chunks.length > 0;
  }

  discard() {
    this.#chunks = [];
    this.microphone.close();
  }

  #add(samples) {
    this.#chunks.push(samples);
    if (this.microphone.seconds < 60 * MAX_MINUTES) return;
    this.finish();
    showNotice(`The recording was ended after ${MAX_MINUTES} minutes. Send it, or remove it.`);
  }
}
