// The question that is being put together: the message box and its attachments.

import { Attachment } from "./attachments.js";
import { byId, element } from "./elements.js";
import { showError } from "./notices.js";

let attachments = [];
let returned = { text: "", attachments: [] }; // what came back from questions that got no answer

export const currentDraft = () => ({ text: byId("text").value.trim(), attachments });

function setAttachments(list) {
  attachments = list;
  byId("attachments").replaceChildren(...attachments.map(listItem));
}

function listItem(attachment) {
  const onclick = () => {
    remove([attachment]);
    byId("text").focus();
  };
  const button = element("button", { type: "button", ariaLabel: `Remove ${attachment.file.name}`, onclick }, "×");
  return element("li", {}, attachment.preview(), button);
}

function remove(unwanted) {
  for (const attachment of unwanted) attachment.release();
  setAttachments(attachments.filter((attachment) => !unwanted.includes(attachment)));
}

export function attach(files) {
  for (const file of files) {
    try {
      setAttachments([...attachments, new Attachment(file)]);
    } catch (error) {
      showError(error);
    }
  }
}

// Empties the draft, and returns what it held.
export function takeDraft() {
  const draft = currentDraft();
  byId("text").value = "";
  setAttachments([]);
  returned = { text: "", attachments: [] };
  return draft;
}

export function takePhotos() {
  const photos = attachments.filter((attachment) => attachment.kind === "image");
  if (photos.length) setAttachments(attachments.filter((attachment) => !photos.includes(attachment)));
  return photos;
}

// Puts a question that got no answer where it can be mended, before whatever has been typed since.
export function returnToDraft(question) {
  const useful = question.attachments.filter((attachment) => attachment.transcript !== "");
  returned = { text: question.text, attachments: useful };
  byId("text").value = [question.text, byId("text").value].filter(Boolean).join("\n");
  setAttachments([...useful, ...attachments]);
}

// Removes a question that came back, since it belongs to the old chat. What the user has typed or edited stays.
export function dropReturnedQuestion() {
  const typed = byId("text").value;
  if (returned.text && `${typed}\n`.startsWith(`${returned.text}\n`)) {
    byId("text").value = typed.slice(returned.text.length + 1);
  }
  remove(returned.attachments.filter((attachment) => attachments.includes(attachment)));
  returned = { text: "", attachments: [] };
}
