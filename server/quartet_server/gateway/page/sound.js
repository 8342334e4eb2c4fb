// Playing spoken answers, and recording questions.

const SAMPLE_RATE = 24000; // of the gateway's pcm16
const LEAD_SECONDS = 0.05; // how far ahead sound is scheduled when nothing is playing, so that its start is not cut
let context;

// Plays an answer's sound as it arrives, and keeps it to be played again.
export class Speech {
  #buffers = [];
  #playing = [];
  #scheduledUntil = 0;

  constructor() {
    context ??= new AudioContext({ sampleRate: SAMPLE_RATE }); // browsers allow it only just after a click or a key
  }

  get seconds() {
    return this.#buffers.reduce((sum, buffer) => sum + buffer.duration, 0);
  }

  add(base64) {
    const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
    const samples = new Int16Array(bytes.buffer);
    const buffer = context.createBuffer(1, samples.length, SAMPLE_RATE);
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    this.#buffers.push(buffer);
    this.#play(buffer);
  }

  replay() {
    this.stop();
    for (const buffer of this.#buffers) this.#play(buffer);
  }

  stop() {
    for (const source of this.#playing.splice(0)) source.stop();
    this.#scheduledUntil = 0;
  }

  #play(buffer) {
    const source = new AudioBufferSourceNode(context, { buffer });
    const isPlaying = this.#scheduledUntil > context.currentTime;
    const start = isPlaying ? this.#scheduledUntil : context.currentTime + LEAD_SECONDS;
    source.connect(context.destination);
    source.start(start);
    this.#playing.push(source);
    this.#scheduledUntil = start + buffer.duration;
  }
}

// Resolves to a function that ends the recording and gives its file.
export async function record() {
  if (!navigator.mediaDevices) throw new Error("Browsers offer the microphone only over HTTPS or on localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(stream);
  const file = new Promise((resolve) => {
    recorder.ondataavailable = (event) => resolve(event.data);
  });
  recorder.start();
  return () => {
    recorder.stop();
    for (const track of stream.getTracks()) track.stop();
    return file;
  };
}
