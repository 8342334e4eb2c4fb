// The side panel: a card for each pod in `/status`, with its memory and its models.

import { element, track } from "./elements.js";

const ROLES = ["visual", "audio", "prefill", "decode"];

function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return `${Math.round(bytes / 2 ** 20)} MiB`;
}

const row = (left, right, className = "") =>
  element("div", { className: `row ${className}` }, left, element("span", {}, right));

export function podCards(pods) {
  const order = (pod) => ROLES.indexOf(pod.report?.role);
  return pods.toSorted((a, b) => order(a) - order(b) || a.address.localeCompare(b.address)).map(card);
}

function card({ address, report }) {
  if (!report) return element("section", { className: "pod" }, row(address, "no answer", "error"));
  const devices = report.devices.flatMap(({ node, device, used_bytes: used, budget_bytes: budget }) => [
    row(node ? `node${node}/${device}` : device, `${size(used)} of ${size(budget)}`),
    track(report.role, [[0, used / budget]]),
  ]);
  const models = Object.entries(report.models).filter(([, model]) => model.parts.length || model.state !== "ready");
  const title = row(element("strong", {}, report.role), report.draining ? `${address}, draining` : address);
  return element("section", { className: "pod", title: report.pod }, title, ...devices, ...models.map(modelRow));
}

function modelRow([name, model]) {
  const details = [
    model.state !== "ready" && model.state,
    model.running && `${model.running} running`,
    model.waiting && `${model.waiting} waiting`,
    model.weight_bytes && size(model.weight_bytes + model.releasable_bytes),
  ];
  const node = row(name, details.filter(Boolean).join(", "), modelClass(model));
  node.title = model.error ?? "";
  return node;
}

function modelClass(model) {
  if (model.error) return "error";
  return model.weight_bytes ? "" : "absent";
}
