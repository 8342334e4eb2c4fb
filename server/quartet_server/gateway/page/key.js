// The API key, and the form that asks for it. The key is kept for as long as the tab is open.

import { byId, setText } from "./elements.js";
import { on } from "./notices.js";

const STORAGE_NAME = "quartet.key";
const HEADER_CHARACTERS = /^[\t\x20-\x7e\xa0-\xff]+$/;
const REFUSED = "That key was refused. Check it, and try again.";

let key = withStorage((storage) => storage.getItem(STORAGE_NAME)) ?? "";

export const currentKey = () => key;

// A browser that blocks storage throws, and the key then lasts until the page is loaded again.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function forgetKey() {
  key = "";
  withStorage((storage) => storage.removeItem(STORAGE_NAME));
  byId("forget-key").hidden = true;
}

function askForKey(message) {
  byId("key-form").hidden = false;
  byId("key").ariaInvalid = String(message === REFUSED);
  setText(byId("key-message"), message);
  byId("key").focus();
  byId("key").select();
}

// Takes note of a 401. A refused key is not sent again, since the gateway logs a warning each time.
export function keyWasRefused(sentKey) {
  if (sentKey !== key) return; // another has been typed in since
  if (key) {
    forgetKey();
    askForKey(REFUSED);
  } else if (byId("key-form").hidden) {
    askForKey("This server needs an API key.");
  }
}

export function keyWasAccepted(sentKey) {
  if (sentKey !== key) return;
  if (key) withStorage((storage) => storage.setItem(STORAGE_NAME, key));
  byId("forget-key").hidden = !key;
  if (byId("key-form").contains(document.activeElement)) byId("text").focus();
  byId("key-form").hidden = true;
  byId("key").value = "";
}

// Calls `tryKey` whenever the user gives a key, or takes it away.
export function onKeyChange(tryKey) {
  on("key-form", "submit", (event) => {
    event.preventDefault();
    const typed = byId("key").value.trim();
    if (!HEADER_CHARACTERS.test(typed)) return askForKey(REFUSED); // no request could carry it
    key = typed;
    byId("key").ariaInvalid = "false";
    setText(byId("key-message"), "Checking the key…");
    tryKey();
  });
  on("forget-key", "click", () => {
    forgetKey();
    tryKey();
  });
}
