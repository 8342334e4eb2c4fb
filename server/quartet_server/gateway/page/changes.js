// Tells the page that some state has changed. Controls are drawn from the state, so they cannot disagree with it.

const changes = new EventTarget();

export const changed = () => changes.dispatchEvent(new Event("change"));

export const onChange = (listener) => changes.addEventListener("change", listener);
