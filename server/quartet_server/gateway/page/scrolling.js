// Keeps the conversation's end in view as it grows, but only while the reader is at the end.

import { byId } from "./elements.js";

const NEAR_PIXELS = 48; // the end moves on while a reader scrolls down to it

const log = byId("log");
let isFollowing = true;
let lastTop = 0;

export function goToEnd() {
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
  setFollowing(true);
}

function setFollowing(value) {
  isFollowing = value;
  if (isFollowing && document.activeElement === byId("latest")) log.focus();
  byId("latest").hidden = isFollowing;
}

// Growth never lowers `scrollTop`, so a view that has moved up and away from the end was moved by the reader.
function noteReadersMove() {
  const gap = log.scrollHeight - log.clientHeight - log.scrollTop;
  if (gap <= 1 || (log.scrollTop > lastTop && gap < NEAR_PIXELS)) setFollowing(true);
  else if (log.scrollTop < lastTop) setFollowing(false);
  lastTop = log.scrollTop;
}

const sizes = new ResizeObserver(() => {
  noteReadersMove(); // its scroll event may be still to come
  if (isFollowing) goToEnd();
});
sizes.observe(log);
sizes.observe(byId("messages"));
log.addEventListener("scroll", noteReadersMove);
byId("latest").addEventListener("click", goToEnd);
