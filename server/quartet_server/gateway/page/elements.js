// Building and updating the page's elements.

// Makes an element. Strings become text nodes, so nothing that a model or a user wrote is read as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const byId = (id) => document.getElementById(id);

// Leaves an unchanged text alone, since a screen reader would read it out again.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Gives `parent` these children, but keeps the nodes that are the same already, and so a reader's selection in them.
export function patch(parent, children) {
  for (const [place, child] of children.entries()) {
    const old = parent.childNodes[place];
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) patch(old, [...child.childNodes]);
    else old.replaceWith(child);
  }
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// Makes a bar in a stage's colour. `spans` are pairs of a start and an end, as shares of the whole.
export function track(stage, spans) {
  const node = element("div", { className: "track", ariaHidden: "true" });
  node.dataset.stage = stage;
  for (const [start, end] of spans) {
    const bar = node.appendChild(element("i"));
    Object.assign(bar.style, { left: `${100 * start}%`, width: `${100 * (end - start)}%` });
  }
  return node;
}
