// Playing spoken answers, one at a time.

import { changed } from "./changes.js";
import { FULL_SCALE, SAMPLE_RATE, samplesFromBase64 } from "./encoding.js";

const LEAD_SECONDS = 0.05; // how far ahead sound is scheduled when nothing is playing, so that its start is not cut

let context;
let current = null; // the speech that has the loudspeaker

// Browsers let sound begin only just after a click or a key, so this is called then, before there is any to play.
export function allowSound() {
  context ??= new AudioContext({ sampleRate: SAMPLE_RATE });
  context.resume();
}

export const isSpeaking = () => current !== null;

export const stopSpeaking = () => current?.stop();

// Plays an answer's sound as it arrives, which is faster than it plays, and keeps it to be played again.
export class Speech {
  seconds = 0;
  #chunks = [];
  #isComplete = false;
  #scheduled = new Map(); // the start time of each source that has not ended
  #scheduledUntil = 0;
  #endedSeconds = 0;
  #onChange;
  #onCutShort;

  constructor({ onChange, onCutShort }) {
    stopSpeaking();
    current = this;
    this.#onChange = onChange;
    this.#onCutShort = onCutShort;
  }

  // It is playing, or will as soon as more sound arrives.
  get isActive() {
    return current === this;
  }

  add(base64) {
    const samples = samplesFromBase64(base64);
    if (!samples.length) return;
    this.#chunks.push(samples);
    this.seconds += samples.length / SAMPLE_RATE;
    if (this.isActive) this.#schedule(samples);
    this.#update();
  }

  // No more sound will come.
  complete() {
    this.#isComplete = true;
    this.#update();
  }

  replay() {
    stopSpeaking();
    allowSound();
    current = this;
    this.#onCutShort = null; // only the first hearing is part of the conversation
    for (const samples of this.#chunks) this.#schedule(samples);
    this.#update();
  }

  stop() {
    if (!this.isActive) return;
    const heardSeconds = this.#heardSeconds();
    current = null;
    for (const source of this.#scheduled.keys()) source.stop();
    this.#scheduled.clear();
    this.#scheduledUntil = 0;
    this.#onCutShort?.(heardSeconds);
    this.#update();
  }

  // Gaps in which the sound came late do not count, and nor does what is still on its way to the loudspeaker.
  #heardSeconds() {
    let seconds = this.#endedSeconds;
    for (const [source, start] of this.#scheduled) {
      seconds += Math.min(Math.max(context.currentTime - start, 0), source.buffer.duration);
    }
    return Math.max(0, seconds - (this.#scheduled.size ? (context.outputLatency ?? 0) : 0));
  }

  #schedule(samples) {
    const buffer = context.createBuffer(1, samples.length, SAMPLE_RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / FULL_SCALE), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    const isPlaying = this.#scheduledUntil > context.currentTime;
    const start = isPlaying ? this.#scheduledUntil : context.currentTime + LEAD_SECONDS;
    source.onended = () => {
      if (!this.#scheduled.delete(source)) return;
      this.#endedSeconds += buffer.duration;
      this.#update();
    };
    source.connect(context.destination);
    source.start(start);
    this.#scheduled.set(source, start);
    this.#scheduledUntil = start + buffer.duration;
  }

  #update() {
    if (this.isActive && this.#isComplete && !this.#scheduled.size) current = null;
    this.#onChange();
    changed();
  }
}
