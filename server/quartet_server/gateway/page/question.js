// A user's message in the conversation.

import { element } from "./elements.js";

export class Question {
  role = "user";
  heard = ""; // the words of its recordings, or of a turn in a call
  #heardLine = element("p", { className: "heard" });

  constructor({ text = "", attachments = [] }) {
    this.text = text;
    this.attachments = attachments;
    this.node = element(
      "li",
      { className: "user" },
      element("span", { className: "unseen" }, "You:"),
      ...attachments.map((attachment) => attachment.preview()),
      this.#heardLine,
      text && element("p", { className: "text" }, text),
    );
  }

  get words() {
    return [this.heard, this.text].filter(Boolean).join("\n");
  }

  // Says what is becoming of the speech, while its words are not known.
  showHearing(label) {
    this.#heardLine.replaceChildren(element("span", { className: "faint" }, label));
  }

  showHeard(words) {
    this.heard = words;
    this.showHearing(words ? "Heard: " : "No speech was heard.");
    if (words) this.#heardLine.append(element("q", {}, words));
  }
}
