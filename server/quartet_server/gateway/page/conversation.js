// The questions and answers so far. Typed ones and those of a call share it, so either can go on from the other.

import { byId } from "./elements.js";

let messages = [];

export function addMessage(message) {
  messages.push(message);
  byId("messages").append(message.node);
  return message;
}

export function removeMessage(message) {
  messages = messages.filter((other) => other !== message);
  message.node.remove();
}

export function clearConversation() {
  for (const attachment of messages.flatMap((message) => message.attachments)) attachment.release();
  messages = [];
  byId("messages").replaceChildren();
}

// Returns what a model is to see, as {role, text, files}. `accepts` picks the files that can be sent to it.
// Many chat templates insist that the roles take turns and that the user begins, so neighbours of one role are joined.
export function history(accepts) {
  const turns = [];
  for (const message of messages) {
    const { role, words } = message;
    const files = unheardFiles(message).filter(accepts);
    if (!words && !files.length) continue;
    const last = turns.at(-1);
    if (last?.role === role) {
      last.text = [last.text, words].filter(Boolean).join("\n");
      last.files.push(...files);
    } else if (last || role === "user") {
      turns.push({ role, text: words, files });
    }
  }
  return turns;
}

// Keeps the files since the last answer from the model, though they stay on show.
export function forgetUnansweredFiles() {
  const lastAnswer = messages.findLastIndex((message) => message.role === "assistant" && message.words);
  for (const message of messages.slice(lastAnswer + 1)) message.attachments = [];
}

export const filesLeftOut = (accepts) => messages.flatMap(unheardFiles).filter((file) => !accepts(file));

// A recording that has been transcribed is among its message's words.
const unheardFiles = (message) => message.attachments.filter((attachment) => attachment.transcript === null);
