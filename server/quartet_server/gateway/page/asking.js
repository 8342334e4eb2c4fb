// One question and its answer, over HTTP: transcribe its recordings, and then stream the chat completion.

import { Answer, MARKS, MAX_TOKENS } from "./answer.js";
import { chatChunks, transcribe } from "./api.js";
import { KIND_NAMES } from "./attachments.js";
import { changed } from "./changes.js";
import { addMessage, filesLeftOut, history, removeMessage } from "./conversation.js";
import { returnToDraft } from "./draft.js";
import { KeyRefused, ServerLost, showError, showNotice } from "./notices.js";
import { waitingFor } from "./progress.js";
import { Question } from "./question.js";
import { checkServerNow } from "./server.js";

export class Asking {
  #model;
  #question;
  #answer;
  #request = new AbortController();
  #step; // the model that is at work before the first token, and what it does
  #transcriptionSeconds = 0;

  constructor(draft, model, aloud) {
    this.#model = model;
    this.#question = addMessage(new Question(draft));
    this.#answer = addMessage(new Answer());
    if (aloud) this.#answer.speak();
    this.#run().catch((error) => this.#fail(error));
  }

  get isActive() {
    return !this.#request.signal.aborted;
  }

  showProgress() {
    if (this.isActive) this.#answer.showProgress(waitingFor(this.#step.modelId, this.#step.work));
  }

  // All of its effects are over when it returns, so nothing of this question can turn up later.
  stop() {
    if (!this.isActive) return;
    this.#answer.speech?.stop();
    if (this.#answer.hasBegun) this.#end(MARKS.stopped);
    else this.#withdraw();
  }

  async #run() {
    await this.#transcribe();
    const accepts = (file) => file.kindFor(this.#model) !== null;
    const [shown] = this.#question.attachments.filter((file) => file.transcript === null);
    if (!shown && !this.#question.words) throw new Error("No speech was heard in the recording.");
    this.#begin(this.#model.id, shown ? `Reading the ${KIND_NAMES[shown.kind]}` : "Reading the question");

    const [leftOut] = filesLeftOut(accepts);
    if (leftOut) showNotice(`Model "${this.#model.id}" is not given this chat's ${KIND_NAMES[leftOut.kind]}.`);
    const messages = await Promise.all(history(accepts).map((turn) => this.#chatMessage(turn)));
    this.#end(await this.#stream(messages));
  }

  #begin(modelId, work) {
    this.#step = { modelId, work };
    this.showProgress();
  }

  // The chat route would transcribe a recording too, but it would not say what it heard.
  async #transcribe() {
    const transcriber = this.#model.transcribe_with;
    this.#begin(transcriber ?? this.#model.id, transcriber ? "Transcribing" : "Reading the question");
    for (const file of this.#question.attachments) {
      if (!transcriber || file.transcript !== null || file.kindFor(this.#model) !== "audio") continue;
      const began = performance.now();
      file.transcript = await transcribe(transcriber, file.file, this.#request.signal);
      this.#transcriptionSeconds += (performance.now() - began) / 1000;
    }
    this.#request.signal.throwIfAborted();
    const transcripts = this.#question.attachments.map((file) => file.transcript).filter((text) => text !== null);
    if (transcripts.length) this.#question.showHeard(transcripts.filter(Boolean).join("\n"));
  }

  async #chatMessage({ role, text, files }) {
    const parts = files.map(async (file) => {
      const type = `${file.kindFor(this.#model)}_url`;
      return { type, [type]: { url: await file.dataUrl() } };
    });
    return { role, content: [...(await Promise.all(parts)), ...(text ? [{ type: "text", text }] : [])] };
  }

  // Fills the answer as its chunks arrive, and resolves to the mark that its ending needs.
  async #stream(messages) {
    const answer = this.#answer;
    const aloud = answer.speech ? { modalities: ["text", "audio"], audio: { format: "pcm16" } } : {};
    const options = { temperature: 0, max_completion_tokens: MAX_TOKENS, return_timings: true, ...aloud };
    let mark = "";
    for await (const chunk of chatChunks({ model: this.#model.id, messages, ...options }, this.#request.signal)) {
      const { delta = {}, finish_reason: finishReason } = chunk.choices[0] ?? {};
      if (delta.reasoning_content) answer.addThought(delta.reasoning_content);
      if (delta.content) answer.addText(delta.content);
      if (delta.audio?.data) answer.speech.add(delta.audio.data);
      if (delta.audio?.finish_reason === "length") mark = MARKS.speechCut;
      if (finishReason === "length") mark = MARKS.cut;
      if (chunk.timings) answer.showTimings(this.#afterTranscription(chunk.timings));
      this.showProgress();
    }
    return mark || (answer.hasText ? "" : MARKS.empty);
  }

  #afterTranscription(spans) {
    const seconds = this.#transcriptionSeconds;
    if (!seconds) return spans;
    const later = spans.map((span) => ({ ...span, start: span.start + seconds, end: span.end + seconds }));
    return [{ stage: "transcription", model: this.#model.transcribe_with, start: 0, end: seconds }, ...later];
  }

  #fail(error) {
    if (!this.isActive) return;
    if (error instanceof ServerLost || error instanceof KeyRefused) checkServerNow();
    if (this.#answer.hasBegun) return this.#end(`Broken off. ${error.message}`);
    this.#withdraw();
    showError(error);
  }

  // A question with no answer leaves the conversation, since whatever is wrong with it would spoil all later ones.
  #withdraw() {
    removeMessage(this.#question);
    removeMessage(this.#answer);
    returnToDraft(this.#question);
    this.#end("");
  }

  #end(mark) {
    if (!this.isActive) return;
    this.#request.abort();
    this.#answer.showMark(mark);
    this.#answer.end();
    changed();
  }
}
