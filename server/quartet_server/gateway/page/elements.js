// Building the page's elements, and the bars that show memory and time.

// Makes an element. Strings become text nodes, so nothing that a model or a user wrote is read as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const byId = (id) => document.getElementById(id);

// Makes a bar in a stage's colour. `spans` are pairs of a start and an end, as shares of the whole.
export function track(stage, spans) {
  const node = element("div", { className: "track" });
  node.dataset.stage = stage;
  for (const [start, end] of spans) {
    const bar = node.appendChild(element("i"));
    Object.assign(bar.style, { left: `${100 * start}%`, width: `${100 * (end - start)}%` });
  }
  return node;
}

// Makes the chart of where an answer's time went, with a row for each stage and model.
export function timings(spans) {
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
  return element("div", { className: "timings" }, ...cells);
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
