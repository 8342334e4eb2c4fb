// A hands-free call. The server finds the turns, and this shows and plays them, and says how much was really heard.

import { Answer, MARKS, MAX_TOKENS } from "./answer.js";
import { KIND_NAMES } from "./attachments.js";
import { changed } from "./changes.js";
import { addMessage, filesLeftOut, forgetUnansweredFiles, history, removeMessage } from "./conversation.js";
import { takePhotos } from "./draft.js";
import { Microphone } from "./microphone.js";
import { takes } from "./models.js";
import { showError, showNotice } from "./notices.js";
import { waitingFor } from "./progress.js";
import { Question } from "./question.js";
import { RealtimeSession } from "./realtime.js";
import { stopSpeaking } from "./speech.js";

// An answer may end while the event that cancels it is on its way.
const HARMLESS_ERRORS = ["response_cancel_not_active"];

export class Call {
  isActive = true;
  microphone = null; // it is opened once the session is ready, so that nothing is said to nobody
  #model;
  #aloud;
  #session;
  #spokenTurns = new Map(); // the questions whose words are not known yet, by item
  #cutAnswers = new Map(); // the answers of which the server is to say what was heard, by item
  #response = null; // the latest: {id, itemId, answer, isRunning}, and the `mark` of why it was abandoned

  constructor(model, aloud) {
    this.#model = model;
    this.#aloud = aloud;
    this.#session = new RealtimeSession(model.id, {
      onEvent: (event) => {
        this.#handlers[event.type]?.(event);
        changed();
      },
      onEnd: (error) => this.#fail(error),
    });
  }

  get isAnswering() {
    return this.#response?.isRunning ?? false;
  }

  // Realtime items hold photos, but no other files.
  accepts = (file) => file.kind === "image" && takes(this.#model, "image");

  showProgress() {
    if (this.isAnswering) this.#response.answer.showProgress(waitingFor(this.#model.id, "Reading the question"));
  }

  // Asks a typed question. Photos alone wait for a spoken one.
  ask(draft) {
    this.#session.send({ type: "response.cancel" }); // also one that the page has not been told of yet
    this.#abandonAnswer(MARKS.interrupted);
    addMessage(new Question(draft));
    this.#session.addTurn({ role: "user", text: draft.text, files: draft.attachments });
    if (draft.text) this.#session.send({ type: "response.create" });
  }

  setAloud(aloud) {
    this.#aloud = aloud;
    this.#updateSession({});
  }

  stopAnswer() {
    if (this.isAnswering) this.#session.send({ type: "response.cancel", response_id: this.#response.id });
    this.#abandonAnswer(MARKS.stopped);
  }

  hangUp() {
    if (!this.isActive) return;
    this.isActive = false;
    this.#session.close();
    this.microphone?.close();
    this.#abandonAnswer(MARKS.stopped);
    for (const itemId of [...this.#spokenTurns.keys()]) this.#settleTurn(itemId, "");
    changed();
  }

  #fail(error) {
    if (!this.isActive) return;
    this.hangUp();
    showError(error);
  }

  #handlers = {
    "session.created": () => {
      const audio = { input: { transcription: { model: "default" } } };
      const include = ["response.reasoning_text"];
      this.#updateSession({ audio, include, temperature: 0, max_output_tokens: MAX_TOKENS });
    },
    "session.updated": () => this.microphone ?? this.#begin(),
    "input_audio_buffer.speech_started": ({ item_id: itemId }) => this.#beginTurn(itemId),
    "input_audio_buffer.speech_stopped": ({ item_id: itemId }) => {
      this.#spokenTurns.get(itemId)?.showHearing("Transcribing…");
    },
    "conversation.item.input_audio_transcription.completed": ({ item_id: itemId, transcript }) => {
      this.#settleTurn(itemId, transcript.trim());
    },
    "conversation.item.input_audio_transcription.failed": ({ item_id: itemId, error }) => {
      // A model that hears by itself still answers.
      this.#spokenTurns.get(itemId)?.showHearing(`Spoken, with no transcript. ${error.message}`);
      this.#spokenTurns.delete(itemId);
    },
    "response.created": ({ response }) => {
      this.#response = { id: response.id, itemId: null, answer: addMessage(new Answer()), isRunning: true };
    },
    "response.reasoning_text.delta": (event) => this.#answerOf(event)?.addThought(event.delta),
    "response.output_text.delta": (event) => this.#answerOf(event)?.addText(event.delta),
    "response.output_audio_transcript.delta": (event) => this.#spokenAnswerOf(event)?.addText(event.delta),
    "response.output_audio.delta": (event) => this.#spokenAnswerOf(event)?.speech.add(event.delta),
    "response.done": ({ response }) => this.#responseDone(response),
    "conversation.item.retrieved": ({ item }) => {
      this.#cutAnswers.get(item.id)?.keepOnly(item.content[0]?.transcript ?? "");
      this.#cutAnswers.delete(item.id);
    },
    error: ({ error }) => {
      if (!this.microphone) this.#fail(new Error(`The call could not be started. ${error.message}`));
      else if (!HARMLESS_ERRORS.includes(error.code)) showNotice(error.message);
    },
  };

  #updateSession(fields) {
    const session = { type: "realtime", output_modalities: [this.#aloud ? "audio" : "text"], ...fields };
    this.#session.send({ type: "session.update", session });
  }

  #begin() {
    const [leftOut] = filesLeftOut(this.accepts);
    if (leftOut) showNotice(`The call is not given this chat's ${KIND_NAMES[leftOut.kind]}.`);
    for (const turn of history(this.accepts)) this.#session.addTurn(turn);
    try {
      this.microphone = new Microphone({
        onSound: (samples) => this.#session.sendSound(samples),
        onLost: (error) => this.#fail(error),
      });
    } catch (error) {
      this.#fail(error);
    }
  }

  // The server cancels its own response when it hears speech, but only the page knows how much of it was played.
  #beginTurn(itemId) {
    this.#abandonAnswer(MARKS.interrupted);
    const photos = takes(this.#model, "image") ? takePhotos() : [];
    if (photos.length) this.#session.addTurn({ role: "user", text: "", files: photos });
    const question = addMessage(new Question({ attachments: photos }));
    question.showHearing("Listening…");
    this.#spokenTurns.set(itemId, question);
  }

  #settleTurn(itemId, words) {
    const question = this.#spokenTurns.get(itemId);
    if (!this.#spokenTurns.delete(itemId)) return;
    if (words || question.attachments.length) question.showHeard(words);
    else removeMessage(question);
  }

  // Deltas of an answer that has been stopped may still be on their way, and belong nowhere.
  #answerOf({ response_id: responseId }) {
    return this.isAnswering && this.#response.id === responseId ? this.#response.answer : null;
  }

  #spokenAnswerOf(event) {
    const response = this.#response;
    const answer = this.#answerOf(event);
    if (answer && !answer.speech) {
      response.itemId = event.item_id;
      answer.speak((heardSeconds) => this.#truncate(response, heardSeconds));
    }
    return answer;
  }

  // Whatever stopped the speech, the server's conversation is to hold only what was heard of it.
  #truncate(response, heardSeconds) {
    if (response.isRunning) this.stopAnswer();
    response.answer.showMark(response.mark ?? MARKS.stopped);
    const item = { item_id: response.itemId };
    const end = Math.floor(1000 * heardSeconds);
    this.#session.send({ type: "conversation.item.truncate", ...item, content_index: 0, audio_end_ms: end });
    this.#session.send({ type: "conversation.item.retrieve", ...item });
    this.#cutAnswers.set(response.itemId, response.answer);
  }

  #abandonAnswer(mark) {
    const response = this.#response;
    const wasRunning = this.isAnswering;
    if (response) Object.assign(response, { mark, isRunning: false });
    stopSpeaking();
    if (!wasRunning) return;
    this.#endAnswer(mark);
    if (!response.answer.hasBegun) removeMessage(response.answer);
  }

  #responseDone({ id, status, status_details: details }) {
    const answer = this.#answerOf({ response_id: id });
    if (!answer) return;
    if (status === "cancelled") return this.#abandonAnswer(MARKS.interrupted);
    if (details?.error?.code === "invalid_image") forgetUnansweredFiles(); // as the session has done
    const failure = `Broken off. ${details?.error?.message ?? "The server gave no cause."}`;
    const marks = { completed: answer.hasText ? "" : MARKS.empty, incomplete: MARKS.cut, failed: failure };
    this.#endAnswer(marks[status]);
  }

  #endAnswer(mark) {
    this.#response.isRunning = false;
    this.#response.answer.showMark(mark);
    this.#response.answer.end();
  }
}
