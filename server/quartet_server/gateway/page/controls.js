// Draws the controls and the banners from the state of the server, the microphone and the answer.

import * as actions from "./actions.js";
import { byId, setText } from "./elements.js";
import { chosenModel, speaks } from "./models.js";
import { clearOutdatedNotice } from "./notices.js";
import { server } from "./server.js";

const MICROPHONE_STATES = {
  opening: "Waiting for the microphone…",
  on: "Microphone on",
  muted: "Microphone muted",
};

export function showControls() {
  setText(byId("connection"), server.state === "down" ? `${server.trouble} Trying again…` : "");
  byId("model").disabled = actions.activeCall() !== null;
  byId("aloud").disabled = !speaks(chosenModel());
  offer("record", actions.microphoneObstacle());
  offer("call", actions.microphoneObstacle());
  offer("send", actions.sendingObstacle());
  offer("stop", actions.canStop() ? "" : "There is nothing to stop.");
  clearOutdatedNotice();
  showMicrophone();
  actions.activeQuestion()?.showProgress();
  actions.activeCall()?.showProgress();
}

// A button that cannot be used keeps the keyboard's focus, and says why when it is pressed.
function offer(id, obstacle) {
  byId(id).ariaDisabled = String(obstacle !== "");
  byId(id).title = obstacle;
}

function showMicrophone() {
  const bar = byId("microphone");
  const call = actions.activeCall();
  const recording = actions.activeRecording();
  const microphone = (call ?? recording)?.microphone;
  const wasHidden = bar.hidden;
  const hadFocus = bar.contains(document.activeElement);
  bar.hidden = !call && !recording;
  bar.dataset.state = microphone?.state ?? "off";
  if (bar.hidden) {
    setText(byId("microphone-state"), "");
    if (hadFocus) byId(byId("hang-up").hidden ? "record" : "call").focus();
    return;
  }

  const seconds = Math.floor(microphone?.seconds ?? 0);
  setText(byId("microphone-state"), MICROPHONE_STATES[microphone?.state] ?? "Calling…");
  setText(byId("microphone-time"), `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`);
  byId("level").value = Math.sqrt(microphone?.level ?? 0); // speech peaks far below full scale
  setText(byId("mute"), microphone?.isMutedByUser ? "Unmute" : "Mute");
  for (const id of ["finish", "discard"]) byId(id).hidden = !recording;
  for (const id of ["mute", "hang-up"]) byId(id).hidden = !call;
  if (wasHidden) byId(call ? "hang-up" : "finish").focus();
}
