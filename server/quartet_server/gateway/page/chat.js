// The page's entry point: it binds the controls to their actions, and starts to watch the server.

import * as actions from "./actions.js";
import { changed, onChange } from "./changes.js";
import { showControls } from "./controls.js";
import { attach } from "./draft.js";
import { byId } from "./elements.js";
import { onKeyChange } from "./key.js";
import { showModels } from "./models.js";
import { on } from "./notices.js";
import { showPods } from "./pods.js";
import { checkServerNow, server, watchServer } from "./server.js";

const TICK_MILLISECONDS = 150; // for the clocks and the microphone's level

function bind(target, name, act) {
  on(target, name, (event) => {
    try {
      act(event);
    } finally {
      changed();
    }
  });
}

// On a narrow screen the panel covers the conversation.
function setPanelOpen(isOpen) {
  byId("show-pods").ariaExpanded = String(isOpen);
  document.body.classList.toggle("panel-open", isOpen);
}

function send(event) {
  event.preventDefault();
  setPanelOpen(false);
  actions.send();
}

bind("composer", "submit", send);
bind("finish", "click", send);
bind("text", "keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
bind(document, "keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  actions.activeRecording()?.discard();
  actions.stop();
});
bind("stop", "click", actions.stop);
bind("clear", "click", actions.newChat);
bind("record", "click", actions.record);
bind("call", "click", actions.call);
bind("mute", "click", () => actions.activeCall()?.microphone?.toggleMute());
bind("discard", "click", actions.closeMicrophone);
bind("hang-up", "click", actions.closeMicrophone);
bind(window, "pagehide", actions.closeMicrophone);
bind("aloud", "change", actions.applyAloud);
bind("show-pods", "click", () => setPanelOpen(byId("show-pods").ariaExpanded === "false"));
on("model", "change", changed);

on("attach", "click", () => byId("files").click());
on("files", "change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
on(document, "paste", (event) => attach(event.clipboardData.files));
on(document, "dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
on(document, "drop", (event) => {
  if (!event.dataTransfer.files.length) return; // text may be dropped into the message box
  event.preventDefault();
  attach(event.dataTransfer.files);
});

onKeyChange(checkServerNow);
onChange(showControls);
showControls();
setInterval(showControls, TICK_MILLISECONDS);
watchServer(() => {
  showModels(server.models);
  showPods(server);
});
