// What the user can do, and why not when they cannot. At most one question, recording or call is under way.

import { Asking } from "./asking.js";
import { KIND_NAMES } from "./attachments.js";
import { Call } from "./call.js";
import { clearConversation } from "./conversation.js";
import { currentDraft, dropReturnedQuestion, takeDraft } from "./draft.js";
import { byId } from "./elements.js";
import { chosenModel, isKnown, speaks, takes } from "./models.js";
import { clearNotice, showNotice } from "./notices.js";
import { Recording } from "./recording.js";
import { goToEnd } from "./scrolling.js";
import { server } from "./server.js";
import { allowSound, isSpeaking, stopSpeaking } from "./speech.js";

let latest = null;

const activeOf = (type) => (latest instanceof type && latest.isActive ? latest : null);
export const activeQuestion = () => activeOf(Asking);
export const activeRecording = () => activeOf(Recording);
export const activeCall = () => activeOf(Call);

const isAloud = () => byId("aloud").checked && speaks(chosenModel());

// An obstacle is a function that says what stands in the way, or returns "" when nothing does.

function modelObstacle() {
  if (server.state === "locked") return "Give an API key first.";
  return chosenModel() ? "" : "There is no chat model to ask yet.";
}

export function sendingObstacle() {
  if (activeQuestion()) return "Wait for the answer, or stop it.";
  if (activeCall() && !activeCall().microphone) return "Wait until the call has begun.";
  return modelObstacle();
}

export function microphoneObstacle() {
  const model = chosenModel();
  if (activeRecording() || activeCall()) return "The microphone is in use.";
  if (modelObstacle()) return modelObstacle();
  if (!isKnown(model)) return `Whether model "${model.id}" takes sound is not known until it has loaded.`;
  return takes(model, "audio") ? "" : `Model "${model.id}" takes no sound. Choose another.`;
}

function attachmentObstacle() {
  const model = chosenModel();
  const accepts = activeCall()?.accepts ?? ((file) => file.kindFor(model) !== null);
  const refused = currentDraft().attachments.find((file) => !accepts(file));
  if (!refused) return "";
  const kind = KIND_NAMES[refused.kind];
  if (activeCall()) return `This call takes no ${kind}. Hang up, or remove the file.`;
  return `Model "${model.id}" takes no ${kind}. Choose another, or remove the file.`;
}

// Tells whether the obstacle is there, and if so shows it for as long as it is.
function isBlockedBy(obstacle) {
  const text = obstacle();
  if (text) showNotice(text, () => obstacle() === text);
  return text !== "";
}

export const canStop = () => Boolean(activeQuestion() || activeCall()?.isAnswering || isSpeaking());

export function send() {
  if (activeRecording()?.finish() === false) return showNotice("Nothing was recorded.");
  if (!currentDraft().text && !currentDraft().attachments.length) return;
  if (isBlockedBy(sendingObstacle) || isBlockedBy(attachmentObstacle)) return;
  clearNotice();
  if (activeCall()) {
    activeCall().ask(takeDraft());
  } else {
    stopSpeaking();
    if (isAloud()) allowSound();
    latest = new Asking(takeDraft(), chosenModel(), isAloud());
  }
  goToEnd();
}

export function stop() {
  activeQuestion()?.stop();
  activeCall()?.stopAnswer();
  stopSpeaking();
}

// The answer is stopped first, or the microphone would hear it.
function listenWith(start) {
  if (activeRecording() || activeCall()) return; // the second click of a double click
  if (isBlockedBy(microphoneObstacle)) return;
  stop();
  clearNotice();
  allowSound();
  latest = start();
}

export const record = () => listenWith(() => new Recording());

export function call() {
  listenWith(() => new Call(chosenModel(), isAloud()));
  goToEnd();
}

export function closeMicrophone() {
  activeRecording()?.discard();
  activeCall()?.hangUp();
}

export function applyAloud() {
  if (!isAloud()) stopSpeaking();
  activeCall()?.setAloud(isAloud());
}

export function newChat() {
  closeMicrophone();
  stop();
  dropReturnedQuestion();
  clearConversation();
  clearNotice();
}
