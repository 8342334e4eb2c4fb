// The files that go with a question: photos, recordings and videos.

import { element } from "./elements.js";
import { dataUrl } from "./encoding.js";
import { isKnown, takes } from "./models.js";

export const KIND_NAMES = { image: "photos", audio: "recordings", video: "videos" };

// Browsers give no type to some photos, such as HEIC's. The server goes by a file's content.
const UNKNOWN_TYPES = ["", "application/octet-stream"];

export class Attachment {
  transcript = null; // the words in a recording, once a transcriber has heard it
  #address;
  #dataUrl;

  constructor(file) {
    this.kind = UNKNOWN_TYPES.includes(file.type) ? "image" : file.type.split("/")[0];
    if (!KIND_NAMES[this.kind]) throw new Error(`"${file.name}" is not a photo, a recording or a video.`);
    this.file = file;
    this.#address = URL.createObjectURL(file);
  }

  // Returns the kind of media as which the model takes the file, or null. A video can stand for its sound.
  kindFor(model) {
    if (!isKnown(model) || takes(model, this.kind)) return this.kind;
    return this.kind === "video" && takes(model, "audio") ? "audio" : null;
  }

  // The file is read once, because every later question sends it again, and it may change on the disk meanwhile.
  dataUrl() {
    this.#dataUrl ??= dataUrl(this.file);
    return this.#dataUrl;
  }

  preview() {
    if (this.kind === "image") return element("img", { src: this.#address, alt: this.file.name });
    return element(this.kind, { src: this.#address, controls: true, ariaLabel: this.file.name });
  }

  release() {
    URL.revokeObjectURL(this.#address);
  }
}
