// The menu of chat models, and what each of them can do.

import { byId, element } from "./elements.js";
import { showNotice } from "./notices.js";

const GROUPS = ["Models", "Adapters", "Aliases"];
const TROUBLED_STATES = ["loading", "failed", "unavailable"];

let offered = [];
let shownMenu = "";
let preferredId = null; // what the user chose, which is taken up again if it leaves the list and comes back

export const chosenModel = () => offered.find((model) => model.id === byId("model").value);

// A model's modalities are unknown until a pod has loaded it.
export const isKnown = (model) => Boolean(model?.input_modalities);
export const takes = (model, modality) => model?.input_modalities?.includes(modality) ?? false;
export const speaks = (model) => model?.output_modalities?.includes("audio") ?? false;

function groupOf(model) {
  if (!model.root) return "Models";
  return model.parent && model.root === model.id ? "Adapters" : "Aliases";
}

const labelOf = (model) => (TROUBLED_STATES.includes(model.state) ? `${model.id} (${model.state})` : model.id);

// Offers the chat models in /v1/models. The menu is rebuilt only when it changes, so as not to close under the user.
export function showModels(listed) {
  const before = chosenModel();
  offered = listed.filter((model) => (model.task ?? "chat") === "chat");
  const menu = JSON.stringify(offered.map((model) => [groupOf(model), labelOf(model), isKnown(model)]));
  if (menu === shownMenu) return;
  shownMenu = menu;
  byId("model").replaceChildren(...GROUPS.map(optionGroup).filter((group) => group.children.length));

  const chosen =
    offered.find((model) => model.id === preferredId) ??
    offered.find((model) => model.id === before?.id && isKnown(model)) ??
    offered.find(isKnown) ??
    offered[0];
  byId("model").value = chosen?.id ?? "";
  if (isKnown(before) && !offered.some((model) => model.id === before.id)) {
    showNotice(`Model "${before.id}" is no longer served.`);
  }
}

function optionGroup(label) {
  const members = offered.filter((model) => groupOf(model) === label);
  return element("optgroup", { label }, ...members.map((model) => new Option(labelOf(model), model.id)));
}

byId("model").addEventListener("change", ({ target }) => {
  preferredId = target.value;
});
