// The Pods panel: a card for each pod in `/status`, with what it is for, its memory, and its models.

import { byId, element, patch, setText, track } from "./elements.js";

const MEBIBYTE = 2 ** 20;
const STAGE_WORK = {
  visual: "encodes photos and videos",
  audio: "hears and speaks",
  prefill: "reads prompts",
  decode: "writes answers",
};
const ROLES = Object.keys(STAGE_WORK);
const MODEL_TROUBLES = {
  asleep: "Its pods are scaled to zero. A request starts them.",
  unavailable: "No pod can run it now.",
  failed: "It cannot answer.",
};

const mebibytes = (bytes) => Math.round(bytes / MEBIBYTE);
const number = (value) => value.toLocaleString("en").replace("-", "−");
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
const note = (text, className = "faint") => text && element("p", { className }, text);
const card = (...children) => element("section", { className: "pod" }, ...children);
const row = (left, right, className = "") =>
  element("div", { className: `row ${className}` }, element("span", {}, left), element("span", {}, right));
const heading = (title, detail = "") =>
  element("div", { className: "row" }, element("h3", {}, title), element("span", { className: "address" }, detail));

export function showPods({ state, status }) {
  byId("panel").classList.toggle("stale", state === "down");
  setText(byId("panel-summary"), summary(state, status));
  const order = (pod) => (pod.report ? ROLES.indexOf(pod.report.role) : ROLES.length);
  const pods = status?.pods.toSorted((a, b) => order(a) - order(b) || a.address.localeCompare(b.address)) ?? [];
  patch(byId("pods"), status ? [...troubleCards(status), ...pods.map(podCard), ...aliasCards(status)] : []);
}

function summary(state, status) {
  if (state === "locked") return "The pods are shown once a key is given.";
  if (!status) return "Nothing has been heard from the server yet.";
  if (state === "down") return "This is what the server said last. It may no longer be true.";
  if (!status.pods.length) return "No worker pod is running.";
  return "The workers behind this server, and their memory.";
}

function podCard({ address, report }) {
  if (!report) {
    const cause = "The gateway gets no report from this pod. It may be starting, stopped or frozen.";
    return card(heading("No answer", address), note(cause, "error"));
  }
  const models = Object.entries(report.models).filter(([, model]) => model.parts.length || model.state !== "ready");
  const home = modelsDevice(report.devices);
  const isGroup = report.devices.some((device) => device.node);
  return card(
    heading(report.follower ? `${report.role} follower` : report.role, address),
    note(purpose(report, isGroup)),
    note(report.draining && "It is stopping: it finishes its requests and takes no new ones.", "warning"),
    ...report.devices.filter((device) => device !== home).flatMap((device) => deviceRows(report, device, isGroup)),
    ...(home ? deviceRows(report, home, isGroup) : []),
    ...models.flatMap(modelRows),
    home && !report.follower && remainderRow(home, models),
  );
}

function purpose({ follower, stages }, isGroup) {
  if (follower) return `Pod ${follower.pod_index} of a group. It computes a share of its leader's models.`;
  const jobs = ROLES.filter((role) => stages.includes(role)).map((role) => STAGE_WORK[role]);
  const work = new Intl.ListFormat("en").format(jobs);
  return [work && sentence(work), isGroup && "It leads a group of pods, as its pod 0."].filter(Boolean).join(" ");
}

// A report gives the models' sizes for one device: the fullest GPU, or else the fullest host.
function modelsDevice(devices) {
  const gpus = devices.filter(({ device }) => device !== "cpu");
  const share = (device) => device.used_bytes / device.budget_bytes;
  return (gpus.length ? gpus : devices).toSorted((a, b) => share(b) - share(a))[0];
}

function deviceRows({ role }, { device, node, used_bytes: used, budget_bytes: budget }, isGroup) {
  const name = device === "cpu" ? "RAM" : `GPU ${device.replace(/^cuda:/, "")}`;
  const label = isGroup ? `${name} of pod ${node}` : `${name} in use`;
  const amount = `${number(mebibytes(used))} of ${number(mebibytes(budget))} MiB`;
  return [row(label, amount, "device"), track(role, [[0, used / budget]])];
}

const heldMebibytes = (model) => mebibytes(model.weight_bytes + model.releasable_bytes);

// It is worked out from the rounded figures, so that the rows add up exactly.
function remainderRow(device, models) {
  const rest = mebibytes(device.used_bytes) - models.reduce((sum, [, model]) => sum + heldMebibytes(model), 0);
  return row(rest < 0 ? "Shared, or still on disk" : "Runtime and buffers", `${number(rest)} MiB`, "part faint");
}

function modelRows([name, model]) {
  const held = heldMebibytes(model);
  const requests = [model.running && `${model.running} running`, model.waiting && `${model.waiting} waiting`];
  const details = [modelState(model), ...requests].filter(Boolean).join(", ");
  const adapters = Object.entries(model.adapters ?? {}).map(([adapter, { state, error, resident }]) => {
    const readyState = resident ? "in memory" : "loads when asked for";
    return note(`Adapter ${adapter}: ${error ?? (state === "ready" ? readyState : state)}`, error ? "error" : "faint");
  });
  const remarks = [
    note(details && sentence(details)),
    note(model.error, "error"),
    ...model.notes.map((text) => note(text)),
    ...adapters,
  ].filter(Boolean);
  return [
    row(name, model.weight_bytes ? `${number(held)} MiB` : "", "part"),
    element("div", { className: "remarks" }, ...remarks),
  ];
}

function modelState(model) {
  if (model.state === "failed") return model.error_is_passing ? "failed for now, and is tried again" : "failed";
  if (model.awaits_room) return "waits for other models to give up memory";
  if (model.state === "draining") return "finishes its requests, and then gives up its memory";
  if (model.state === "evicted") return `${model.loads ? "unloaded" : "not loaded yet"}; a request loads it`;
  if (model.state === "ready") return model.pinned ? "pinned in memory" : "";
  const share = model.downloaded ?? 1;
  return share < 1 ? `downloading, ${Math.floor(100 * share)}%` : "loading";
}

// These are the models whose trouble no pod's card need show, such as one with no pods at all.
function troubleCards({ models }) {
  return Object.entries(models)
    .filter(([, model]) => MODEL_TROUBLES[model.state])
    .map(([name, { state, error }]) => {
      return card(heading(`Model ${name}`), note(MODEL_TROUBLES[state]), note(error, "error"));
    });
}

function aliasCards({ aliases = {} }) {
  return Object.entries(aliases).map(([alias, targets]) => {
    const total = targets.reduce((sum, target) => sum + target.weight, 0);
    const rows = targets.flatMap(({ name, weight, state, error }) => [
      row(state === "ready" ? name : `${name} (${state})`, `${Math.round((100 * weight) / total)}%`),
      note(error, "error"),
    ]);
    return card(heading(`Alias ${alias}`), note("Its requests are shared among these models."), ...rows);
  });
}
