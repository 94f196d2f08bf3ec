// Building elements. A string is always a text node, so data never becomes markup.

const withoutBlanks = (children) => children.flat(Infinity).filter((each) => each || each === 0);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

/** Builds an HTML element. An attribute named `on…` is an event listener. */
export function el(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/** Builds an SVG element. */
export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replaces the children. Lists are flattened, and null, false and "" are left out. */
export function fill(node, ...children) {
  node.replaceChildren(...withoutBlanks(children));
  return node;
}

/** Replaces the children only if they differ, so that a refresh keeps focus and selection. */
export function update(node, ...children) {
  const next = fill(node.cloneNode(), children);
  if (!next.isEqualNode(node)) node.replaceChildren(...next.childNodes);
}
