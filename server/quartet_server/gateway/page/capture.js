// An audio worklet that turns the microphone's sound into 16-bit samples at the rate that the gateway takes.
// It resamples by itself because not every browser connects a microphone to a context of another rate.

const CHUNK_SECONDS = 0.04;

class Capture extends AudioWorkletProcessor {
  #inputsPerOutput;
  #chunk;
  #length = 0;
  #sum = 0;
  #covered = 0; // how many input samples, or parts of them, `#sum` holds

  constructor({ processorOptions: { rate } }) {
    super();
    this.#inputsPerOutput = sampleRate / rate;
    this.#chunk = new Int16Array(Math.round(rate * CHUNK_SECONDS));
  }

  // Each output is the mean of the inputs that it spans, which also damps the tones that are too high for its rate.
  process([[samples = []]]) {
    for (const sample of samples) {
      let unused = 1;
      while (this.#covered + unused >= this.#inputsPerOutput) {
        const share = this.#inputsPerOutput - this.#covered;
        this.#emit((this.#sum + share * sample) / this.#inputsPerOutput);
        unused -= share;
        this.#sum = 0;
        this.#covered = 0;
      }
      this.#sum += unused * sample;
      this.#covered += unused;
    }
    return true;
  }

  #emit(value) {
    this.#chunk[this.#length++] = Math.round(32767 * Math.max(-1, Math.min(1, value)));
    if (this.#length < this.#chunk.length) return;
    this.port.postMessage(this.#chunk);
    this.#length = 0;
  }
}

registerProcessor("capture", Capture);
