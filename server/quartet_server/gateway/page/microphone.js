// The microphone. Only this module opens it, and its state is read from the device's track.

import { changed } from "./changes.js";
import { FULL_SCALE, SAMPLE_RATE } from "./encoding.js";
import { ServerLost } from "./notices.js";

// Without echo cancellation, a call would hear its own answers and interrupt them.
const CONSTRAINTS = { audio: { echoCancellation: true, channelCount: 1 } };
const REFUSALS = {
  NotAllowedError: "The browser does not let this page use the microphone. Allow it in the site's settings.",
  NotFoundError: "There is no microphone.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

export class Microphone {
  level = 0; // the peak of the last moment's sound, from 0 to 1
  seconds = 0;
  #context;
  #track = null;
  #isClosed = false;

  // `onSound` gets the samples as they come. `onLost` gets an error if it cannot be opened, or is taken away.
  constructor({ onSound, onLost }) {
    if (!navigator.mediaDevices) throw new Error("Browsers offer the microphone only over HTTPS or on localhost.");
    this.#context = new AudioContext();
    const lose = (error) => {
      if (this.#isClosed) return;
      this.close();
      onLost(REFUSALS[error.name] ? new Error(REFUSALS[error.name]) : error);
    };
    this.#open(onSound, lose).catch(lose);
  }

  // One of "opening", "on", "muted" and "off".
  get state() {
    if (this.#isClosed || this.#track?.readyState === "ended") return "off";
    if (!this.#track) return "opening";
    return this.#track.enabled && !this.#track.muted ? "on" : "muted";
  }

  get isMutedByUser() {
    return this.#track?.enabled === false;
  }

  toggleMute() {
    if (this.#track) this.#track.enabled = !this.#track.enabled;
    changed();
  }

  close() {
    if (this.#isClosed) return;
    this.#isClosed = true;
    this.#track?.stop();
    this.#context.close();
    changed();
  }

  async #open(onSound, lose) {
    // The worklet comes first, so that no word is missed once the page says that the microphone is on.
    await this.#context.audioWorklet.addModule(new URL("capture.js", import.meta.url)).catch(() => {
      throw new ServerLost("The microphone was not opened, because the server could not be reached.");
    });
    if (this.#isClosed) return;
    const stream = await navigator.mediaDevices.getUserMedia(CONSTRAINTS);
    [this.#track] = stream.getAudioTracks();
    if (this.#isClosed) return this.#track.stop(); // the user gave up while the browser asked for permission

    this.#track.onended = () => lose(new Error("The microphone was switched off or unplugged."));
    this.#track.onmute = changed;
    this.#track.onunmute = changed;
    const mono = { channelCount: 1, channelCountMode: "explicit" };
    const options = { ...mono, processorOptions: { rate: SAMPLE_RATE } };
    const capture = new AudioWorkletNode(this.#context, "capture", options);
    capture.port.onmessage = ({ data: samples }) => {
      if (this.#isClosed) return;
      this.level = samples.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 0) / FULL_SCALE;
      this.seconds += samples.length / SAMPLE_RATE;
      onSound(samples);
    };
    // The worklet's output is silent. Some browsers run only the nodes that lead to the loudspeaker.
    this.#context.createMediaStreamSource(stream).connect(capture).connect(this.#context.destination);
    this.#context.resume(); // a context that was not made just after a click may run once the microphone is on
    changed();
  }
}
