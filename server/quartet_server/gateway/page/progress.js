// Says what a request is waiting for, from what the server last said of its model.

import { server } from "./server.js";

// Returns what holds the model up, or else `work`, which is what it does when nothing does.
export function waitingFor(modelId, work) {
  if (server.state === "down") return "Waiting for the server";
  const model = server.models.find(({ id }) => id === modelId);
  const name = model?.parent ?? model?.root ?? modelId;
  const reports = (server.status?.pods ?? []).map((pod) => pod.report?.models[name]).filter(Boolean);
  const downloads = reports.map((report) => report.downloaded ?? 1).filter((share) => share < 1);
  if (reports.some((report) => report.awaits_room)) return `Waiting for memory for ${modelId}`;
  switch (model?.state) {
    case "asleep":
      return `Starting the pods of ${modelId}`;
    case "unavailable":
      return `Waiting for a pod that runs ${modelId}`;
    case "loading":
    case "reloading":
    case "evicted":
      if (downloads.length) return `Downloading ${modelId} (${Math.floor(100 * Math.min(...downloads))}%)`;
      return `Loading ${modelId}`;
    default:
      return work;
  }
}
