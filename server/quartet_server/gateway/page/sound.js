const RATE = 24000;
const LEAD_SECONDS = 0.05;
let context;

// Plays an answer's sound as it arrives, and keeps it to be played again.
export class Speech {
  #buffers = [];
  #playing = [];
  #until = 0;

  constructor() {
    context ??= new AudioContext({ sampleRate: RATE }); // browsers allow it only just after a click or a key
  }

  get seconds() {
    return this.#buffers.reduce((sum, buffer) => sum + buffer.duration, 0);
  }

  add(base64) {
    const samples = new Int16Array(Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0)).buffer);
    const buffer = context.createBuffer(1, samples.length, RATE);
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
    this.#until = 0;
  }

  #play(buffer) {
    const source = new AudioBufferSourceNode(context, { buffer });
    const start = this.#until > context.currentTime ? this.#until : context.currentTime + LEAD_SECONDS;
    source.connect(context.destination);
    source.start(start);
    this.#playing.push(source);
    this.#until = start + buffer.duration;
  }
}

// Resolves to a function that ends the recording and gives its file.
export async function record() {
  if (!navigator.mediaDevices) throw new Error("Browsers offer the microphone only over HTTPS or on localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(stream);
  const file = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
  recorder.start();
  return () => {
    recorder.stop();
    for (const track of stream.getTracks()) track.stop();
    return file;
  };
}
