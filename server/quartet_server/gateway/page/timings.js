// The chart of where an answer's time went.

import { element, track } from "./elements.js";

// Makes the chart, with a row for each stage and model.
export function timingsChart(spans) {
  const total = Math.max(...spans.map((span) => span.end));
  const rows = new Map();
  for (const span of spans.toSorted((a, b) => a.start - b.start)) {
    const name = [span.stage, span.model].filter(Boolean).join(" · ");
    rows.set(name, [...(rows.get(name) ?? []), span]);
  }
  const cells = [...rows].flatMap(([name, rowSpans]) => [
    element("span", {}, name),
    track(rowSpans[0].stage, rowSpans.map((span) => [span.start / total, span.end / total])),
    element("span", {}, `${coveredSeconds(rowSpans).toFixed(2)} s`),
  ]);
  const properties = { className: "timings", role: "group", ariaLabel: "Time in each stage", ariaLive: "off" };
  return element("div", properties, ...cells);
}

// Adds up spans that are sorted by their start. Overlaps, such as those of several images, count once.
function coveredSeconds(spans) {
  let seconds = 0;
  let reached = 0;
  for (const { start, end } of spans) {
    seconds += Math.max(0, end - Math.max(start, reached));
    reached = Math.max(reached, end);
  }
  return seconds;
}
