// The page's entry point: the conversation, its controls, and the polling of pods and models.

import { chatChunks, dataUrl, get } from "./api.js";
import { byId, element, timings } from "./elements.js";
import { podCards } from "./pods.js";
import { record, Speech } from "./sound.js";

const WATCH_MILLISECONDS = 1000;
const MAX_TOKENS = 512;

let models = [];
let conversation = [];
let attachments = [];
let runningRequest = null; // the AbortController of the answer that is being streamed
let speech = null; // the spoken answer that was played last
let endRecording = null; // set while the microphone is on

const chosenModel = () => models.find((model) => model.id === byId("model").value);
const supports = (direction, modality) => chosenModel()?.[`${direction}_modalities`]?.includes(modality) ?? false;

// Listens for an event on an element or an id, and shows whatever the handler throws.
function on(target, name, handle) {
  const node = typeof target === "string" ? byId(target) : target;
  node.addEventListener(name, async (event) => {
    try {
      await handle(event);
    } catch (error) {
      byId("problem").textContent = error.message;
    }
  });
}

function showControls() {
  byId("aloud").disabled = !supports("output", "audio");
  byId("record").disabled = !supports("input", "audio");
  byId("record").textContent = endRecording ? "Stop and send" : "Record";
  byId("send").disabled = !chosenModel();
  byId("send").textContent = runningRequest ? "Stop" : "Send";
}

function showAttachments() {
  const remove = (part) => () => {
    attachments = attachments.filter((other) => other !== part);
    showAttachments();
  };
  const button = (part) => element("button", { type: "button", ariaLabel: "Remove", onclick: remove(part) }, "×");
  byId("attachments").replaceChildren(...attachments.flatMap((part) => [partElement(part), button(part)]));
}

function partElement(part) {
  if (part.image_url) return element("img", { src: part.image_url.url, alt: "A photo" });
  if (part.audio_url) return element("audio", { src: part.audio_url.url, controls: true });
  return element("p", { className: "text" }, part.text);
}

async function attach(files) {
  for (const file of [...files]) {
    const type = /^(audio|video)\//.test(file.type) ? "audio_url" : "image_url";
    attachments.push({ type, [type]: { url: await dataUrl(file) } });
  }
  showAttachments();
}

async function send() {
  const text = byId("text").value.trim();
  const question = { role: "user", content: [...attachments, ...(text ? [{ type: "text", text }] : [])] };
  if (runningRequest || !chosenModel() || !question.content.length) return;
  const messages = conversation; // "New chat" may replace the list meanwhile
  const sentAttachments = attachments;
  const asked = element("li", { className: "user" }, ...question.content.map(partElement));
  const answer = element("li", { className: "assistant" }, element("p", { className: "text" }));
  byId("messages").append(asked, answer);
  byId("text").value = "";
  byId("problem").textContent = "";
  attachments = [];
  runningRequest = new AbortController();
  showAttachments();
  showControls();
  try {
    await streamAnswer([...messages, question], answer);
  } catch (error) {
    if (!runningRequest.signal.aborted) byId("problem").textContent = error.message;
  }
  if (answer.firstChild.textContent || answer.querySelector(".timings")) {
    messages.push(question, { role: "assistant", content: answer.firstChild.textContent });
  } else {
    // The question goes back to where it can be mended.
    asked.remove();
    answer.remove();
    byId("text").value ||= text;
    attachments.unshift(...sentAttachments);
    showAttachments();
  }
  runningRequest = null;
  showControls();
}

// Fills the `answer` element as its text, sound and timings arrive.
async function streamAnswer(messages, answer) {
  speech?.stop();
  const answerSpeech = byId("aloud").checked && supports("output", "audio") ? new Speech() : null;
  speech = answerSpeech;
  const aloud = answerSpeech ? { modalities: ["text", "audio"], audio: { format: "pcm16" } } : {};
  const options = { temperature: 0, max_completion_tokens: MAX_TOKENS, return_timings: true, ...aloud };
  answer.scrollIntoView();
  for await (const chunk of chatChunks({ model: chosenModel().id, messages, ...options }, runningRequest.signal)) {
    const { content, audio } = chunk.choices[0]?.delta ?? {};
    if (content) answer.firstChild.append(answer.firstChild.textContent ? content : content.trimStart());
    if (audio?.data) answerSpeech.add(audio.data);
    if (chunk.timings) answer.append(timings(chunk.timings));
    answer.scrollIntoView({ block: "end" });
  }
  const replay = () => {
    speech?.stop();
    speech = answerSpeech;
    speech.replay();
  };
  if (answerSpeech?.seconds) {
    answer.append(element("button", { onclick: replay }, `Hear again (${answerSpeech.seconds.toFixed(1)} s)`));
  }
  answer.scrollIntoView({ block: "end" });
}

function stop() {
  runningRequest?.abort();
  speech?.stop();
}

// Offers the chat models. The menu is rebuilt only when they change, so that it does not close under the user.
function showModels(listed) {
  const ids = () => models.map((model) => model.id).join();
  const idsBefore = ids();
  const selected = byId("model").value;
  models = listed.filter((model) => (model.task ?? "chat") === "chat"); // a task is unknown until a pod has loaded it
  if (ids() !== idsBefore) {
    byId("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === selected)));
  }
}

async function watch() {
  try {
    const [status, list] = await Promise.all([get("status"), get("v1/models")]);
    byId("pods").replaceChildren(...podCards(status.pods));
    showModels(list.data);
  } catch (error) {
    byId("pods").replaceChildren(element("p", { className: "error" }, error.message));
  }
  showControls();
  setTimeout(watch, WATCH_MILLISECONDS);
}

on("composer", "submit", (event) => {
  event.preventDefault();
  return runningRequest ? stop() : send();
});
on("text", "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  return send();
});
on("record", "click", async () => {
  stop();
  if (!endRecording) {
    endRecording = await record();
    showControls();
    return;
  }
  const finishRecording = endRecording;
  endRecording = null;
  showControls();
  await attach([await finishRecording()]);
  await send();
});
on("clear", "click", () => {
  stop();
  conversation = [];
  byId("messages").replaceChildren();
});
on("model", "change", showControls);
on("attach", "click", () => byId("files").click());
on("files", "change", async ({ target }) => {
  await attach(target.files);
  target.value = "";
});
on(document, "paste", (event) => attach(event.clipboardData.files));
on(document, "dragover", (event) => event.preventDefault());
on(document, "drop", (event) => {
  event.preventDefault();
  return attach(event.dataTransfer.files);
});
watch();
