import { chatChunks, dataUrl, get } from "./api.js";
import { byId, element, timings } from "./elements.js";
import { podCards } from "./pods.js";
import { record, Speech } from "./sound.js";

const WATCH_MILLISECONDS = 1000;
const MOST_TOKENS = 512;

let models = [];
let history = [];
let attachments = [];
let asking, speech, endRecording;

const chosen = () => models.find((model) => model.id === byId("model").value);
const can = (side, kind) => chosen()?.[`${side}_modalities`]?.includes(kind) ?? false;

function on(target, name, handle) {
  (typeof target === "string" ? byId(target) : target).addEventListener(name, async (event) => {
    try {
      await handle(event);
    } catch (error) {
      byId("problem").textContent = error.message;
    }
  });
}

function showControls() {
  byId("aloud").disabled = !can("output", "audio");
  byId("record").disabled = !can("input", "audio");
  byId("record").textContent = endRecording ? "Stop and send" : "Record";
  byId("send").disabled = !chosen();
  byId("send").textContent = asking ? "Stop" : "Send";
}

function showAttachments() {
  const remove = (part) => () => {
    attachments = attachments.filter((other) => other !== part);
    showAttachments();
  };
  const button = (part) => element("button", { type: "button", ariaLabel: "Remove", onclick: remove(part) }, "×");
  byId("attachments").replaceChildren(...attachments.flatMap((part) => [shown(part), button(part)]));
}

function shown(part) {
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
  if (asking || !chosen() || !question.content.length) return;
  const [messages, kept] = [history, attachments];
  const asked = element("li", { className: "user" }, ...question.content.map(shown));
  const answer = element("li", { className: "assistant" }, element("p", { className: "text" }));
  byId("messages").append(asked, answer);
  byId("text").value = byId("problem").textContent = "";
  attachments = [];
  asking = new AbortController();
  showAttachments();
  showControls();
  try {
    await stream([...messages, question], answer);
  } catch (error) {
    if (!asking.signal.aborted) byId("problem").textContent = error.message;
  }
  if (answer.firstChild.textContent || answer.querySelector(".timings")) {
    messages.push(question, { role: "assistant", content: answer.firstChild.textContent });
  } else {
    // The question goes back to where it can be mended.
    asked.remove();
    answer.remove();
    byId("text").value ||= text;
    attachments.unshift(...kept);
    showAttachments();
  }
  asking = null;
  showControls();
}

async function stream(messages, answer) {
  speech?.stop();
  const own = (speech = byId("aloud").checked && can("output", "audio") ? new Speech() : null);
  const aloud = own ? { modalities: ["text", "audio"], audio: { format: "pcm16" } } : {};
  const options = { temperature: 0, max_completion_tokens: MOST_TOKENS, return_timings: true, ...aloud };
  answer.scrollIntoView();
  for await (const chunk of chatChunks({ model: chosen().id, messages, ...options }, asking.signal)) {
    const { content, audio } = chunk.choices[0]?.delta ?? {};
    if (content) answer.firstChild.append(answer.firstChild.textContent ? content : content.trimStart());
    if (audio?.data) own.add(audio.data);
    if (chunk.timings) answer.append(timings(chunk.timings));
    answer.scrollIntoView({ block: "end" });
  }
  const replay = () => {
    speech?.stop();
    (speech = own).replay();
  };
  if (own?.seconds) answer.append(element("button", { onclick: replay }, `Hear again (${own.seconds.toFixed(1)} s)`));
  answer.scrollIntoView({ block: "end" });
}

function stop() {
  asking?.abort();
  speech?.stop();
}

async function watch() {
  try {
    const [status, list] = await Promise.all([get("status"), get("v1/models")]);
    byId("pods").replaceChildren(...podCards(status.pods));
    const [before, choice] = [models.map((model) => model.id).join(), byId("model").value];
    models = list.data.filter((model) => (model.task ?? "chat") === "chat"); // unknown, until a pod has had it;
    if (models.map((model) => model.id).join() !== before) {
      byId("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === choice)));
    }
  } catch (error) {
    byId("pods").replaceChildren(element("p", { className: "error" }, error.message));
  }
  showControls();
  setTimeout(watch, WATCH_MILLISECONDS);
}

on("composer", "submit", (event) => {
  event.preventDefault();
  return asking ? stop() : send();
});
on("text", "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  return send();
});
on("record", "click", async () => {
  const end = endRecording;
  stop();
  endRecording = end ? null : await record();
  showControls();
  if (!end) return;
  await attach([await end()]);
  await send();
});
on("clear", "click", () => {
  stop();
  history = [];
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
