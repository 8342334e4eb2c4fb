// Watches the server: whether it answers, and what it says of its pods and models.

import { get } from "./api.js";
import { changed } from "./changes.js";
import { currentKey, keyWasAccepted } from "./key.js";
import { clearServerNotice, KeyRefused, ServerLost } from "./notices.js";

const PAUSE_MILLISECONDS = 1000;
const LOCKED_PAUSE_MILLISECONDS = 10_000; // little changes until a key is typed in, which ends the pause
const FROZEN_AFTER_MILLISECONDS = 5000;

export const server = {
  state: "connecting", // and then "up", "locked" or "down"
  trouble: "", // why it is down
  status: null, // the last answer of /status
  models: [], // the last answer of /v1/models
};

let round = new AbortController();

// Gives up the check or the pause that is under way, and asks the server again.
export const checkServerNow = () => round.abort();

// Calls `onChecked` after every check. An error in it is logged, and does not end the watch.
export async function watchServer(onChecked) {
  while (true) {
    round = new AbortController();
    await check(round.signal).then(onChecked).catch(reportError);
    changed();
    await pause(server.state === "locked" ? LOCKED_PAUSE_MILLISECONDS : PAUSE_MILLISECONDS, round.signal);
  }
}

async function check(givenUp) {
  const key = currentKey();
  // A frozen server still accepts connections, so only a deadline shows it.
  const deadline = AbortSignal.timeout(FROZEN_AFTER_MILLISECONDS);
  const signal = AbortSignal.any([givenUp, deadline]);
  try {
    const list = await get("v1/models", signal);
    const status = await get("status", signal);
    if (server.state !== "up") clearServerNotice();
    Object.assign(server, { state: "up", trouble: "", status, models: list.data });
    keyWasAccepted(key);
  } catch (error) {
    if (givenUp.aborted) return;
    if (error instanceof KeyRefused) Object.assign(server, { state: "locked", trouble: "", status: null });
    else Object.assign(server, { state: "down", trouble: troubleOf(error, deadline.aborted) });
  }
}

function troubleOf(error, isLate) {
  if (isLate) return "The server is not answering.";
  if (error instanceof ServerLost) return "The server cannot be reached.";
  return error instanceof SyntaxError ? "What answers at this address is not the server." : error.message;
}

function pause(milliseconds, givenUp) {
  return new Promise((resolve) => {
    if (givenUp.aborted) return resolve();
    setTimeout(resolve, milliseconds);
    givenUp.addEventListener("abort", resolve);
  });
}
