// A model's message in the conversation: its thoughts, its text, its speech, and how it ended.

import { element, setText } from "./elements.js";
import { Speech } from "./speech.js";
import { timingsChart } from "./timings.js";

export const MAX_TOKENS = 4096; // room for thoughts and a long story, yet an end to a small model's loop

export const MARKS = {
  stopped: "Stopped.",
  interrupted: "Interrupted.",
  cut: "Cut off, because the answer reached its limit of tokens.",
  speechCut: "The speech was cut off, because it ran too long for its text.",
  empty: "The model gave an empty answer.",
};

export class Answer {
  role = "assistant";
  attachments = [];
  speech = null;
  // A screen reader waits while this is busy, and then reads the answer whole rather than token by token.
  #body = element("div", { ariaBusy: "true" });
  #thoughts = element("p", { className: "thought" });
  #thoughtsBox = element("details", { open: true, hidden: true }, element("summary", {}, "Thoughts"), this.#thoughts);
  #text = element("p", { className: "text" });
  #unsaid = element("p", { className: "unsaid" });
  #mark = element("p", { className: "mark" });
  #progress = element("p", { className: "progress" });
  #seconds = element("span", { ariaHidden: "true" });
  #doing = element("span");
  #speechButton = element("button", { type: "button", hidden: true, ariaLive: "off" });
  #began = performance.now();

  constructor() {
    const speaker = element("span", { className: "unseen" }, "Answer:");
    this.#body.append(speaker, this.#thoughtsBox, this.#text, this.#unsaid, this.#mark);
    this.#progress.append(this.#doing, this.#seconds);
    this.node = element("li", { className: "assistant" }, this.#body, this.#progress, this.#speechButton);
    this.#speechButton.onclick = () => (this.speech.isActive ? this.speech.stop() : this.speech.replay());
  }

  get words() {
    return this.#text.textContent;
  }

  get hasText() {
    return this.#text.hasChildNodes();
  }

  get hasThoughts() {
    return this.#thoughts.hasChildNodes();
  }

  get hasBegun() {
    return this.hasText || this.hasThoughts;
  }

  // From now on the answer is spoken. `onCutShort` is told the seconds that were heard, if it is not heard to its end.
  speak(onCutShort) {
    this.speech ??= new Speech({ onChange: () => this.#showSpeech(), onCutShort });
  }

  addThought(text) {
    appendText(this.#thoughts, text);
    this.#thoughtsBox.hidden = !this.hasThoughts;
  }

  addText(text) {
    appendText(this.#text, text);
  }

  // Sets apart the text that was written but never spoken, which later questions then leave out.
  keepOnly(spokenText) {
    const written = this.words + this.#unsaid.textContent;
    const spoken = spokenText.trim();
    if (!written.startsWith(spoken)) return;
    this.#text.textContent = spoken;
    this.#unsaid.textContent = written.slice(spoken.length).trim();
  }

  // `waitingFor` says what goes on before the model's first token.
  showProgress(waitingFor) {
    let doing = waitingFor;
    if (this.hasText) doing = this.speech?.isActive ? "Writing and speaking" : "Writing";
    else if (this.hasThoughts) doing = "Thinking";
    setText(this.#doing, `${doing}…`);
    setText(this.#seconds, ` ${Math.floor((performance.now() - this.#began) / 1000)} s`);
  }

  showTimings(spans) {
    if (spans.length) this.#speechButton.before(timingsChart(spans));
  }

  showMark(mark) {
    this.#mark.textContent = mark;
  }

  end() {
    this.#progress.remove();
    this.#body.ariaBusy = "false";
    this.speech?.complete();
  }

  #showSpeech() {
    const { isActive, seconds } = this.speech;
    this.#speechButton.hidden = !seconds;
    setText(this.#speechButton, isActive ? "Stop speaking" : `Hear again (${seconds.toFixed(1)} s)`);
  }
}

function appendText(node, text) {
  if (node.lastChild) node.lastChild.appendData(text);
  else if (text.trim()) node.append(text.trimStart());
}
