// The forms in which sound and files travel. All sound is 16-bit mono PCM.

export const SAMPLE_RATE = 24000;
export const FULL_SCALE = 32768;

export function toBase64(typedArray) {
  const bytes = new Uint8Array(typedArray.buffer, typedArray.byteOffset, typedArray.byteLength);
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

export function samplesFromBase64(base64) {
  return new Int16Array(Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0)).buffer);
}

// Joins arrays of samples into a WAV file.
export function wavFile(chunks, name) {
  const size = chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
  const header = ["RIFF", Uint32Array.of(36 + size), "WAVE"];
  const pcmInOneChannel = Uint16Array.of(1, 1);
  const samplesAndBytesPerSecond = Uint32Array.of(SAMPLE_RATE, 2 * SAMPLE_RATE);
  const bytesAndBitsPerSample = Uint16Array.of(2, 16);
  const format = ["fmt ", Uint32Array.of(16), pcmInOneChannel, samplesAndBytesPerSecond, bytesAndBitsPerSample];
  return new File([...header, ...format, "data", Uint32Array.of(size), ...chunks], name, { type: "audio/wav" });
}

// Resolves to a file as a data URL.
export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: () => reject(new Error(`The file "${file.name}" could not be read.`)),
    });
    reader.readAsDataURL(file);
  });
}
