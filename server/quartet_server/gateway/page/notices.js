// The notice above the message box, which says what went wrong with the last thing that the user did.

import { byId } from "./elements.js";

// The server could not be reached, or its connection broke.
export class ServerLost extends Error {}

// The server wants a key, or another one.
export class KeyRefused extends Error {}

let shownError = null;
let isStillTrue = () => true;

// The notice stays until the user's next question, or for as long as `holds` returns true.
export function showNotice(text, holds = () => true) {
  shownError = null;
  isStillTrue = holds;
  byId("problem").textContent = text;
}

export const clearNotice = () => showNotice("");

export function showError(error) {
  showNotice(error.message);
  shownError = error;
}

export function clearOutdatedNotice() {
  if (!isStillTrue()) clearNotice();
}

// Clears a notice that stops being true when the server answers again.
export function clearServerNotice() {
  if (shownError instanceof ServerLost || shownError instanceof KeyRefused) clearNotice();
}

// Listens for an event on an element or an id, and shows whatever the handler throws.
export function on(target, name, handle) {
  const node = typeof target === "string" ? byId(target) : target;
  node.addEventListener(name, async (event) => {
    try {
      await handle(event);
    } catch (error) {
      showError(error);
    }
  });
}

on("dismiss", "click", () => {
  clearNotice();
  byId("text").focus();
});
