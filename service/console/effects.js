// What an edit of the ontology changes.

import { el } from "./dom.js";
import { chips, facts, table, textBlock } from "./widgets.js";

/** Builds the report of an edit from the reply of `PUT /ontology`. */
export function effects({ routes, snapshots, principals = {}, reasons }) {
  const chain = (rungs) => (rungs === null ? "no such policy" : rungs.join(" → ") || "no rung");
  const all = Object.entries(routes).map(([policy, { before, after }]) => [
    policy,
    chain(before),
    chain(after),
  ]);
  const changed = all.filter(([, before, after]) => before !== after);
  const why = Object.entries(reasons).map(([name, reason]) => `${name}: ${reason}`);
  return [
    section("Routes", changed.length > 0 && table(["Policy", "Before", "After"], changed)),
    section("Snapshots", lists(snapshots), why.map((text) => el("p", { class: "note" }, text))),
    section("Principals", lists(principals)),
  ];
}

/** Builds a block of the lines that only one of two texts has. */
export function difference(before, after) {
  const only = (text, other, sign) => {
    const known = new Set(other.split("\n"));
    const line = (each, index) => (known.has(each) ? [] : [`${sign} ${index + 1}: ${each}`]);
    return text.split("\n").flatMap(line);
  };
  const lines = [...only(before, after, "-"), ...only(after, before, "+")];
  return textBlock(lines.join("\n") || "Lines were only moved, repeated or left out in one place.");
}

function section(title, content, ...more) {
  const none = el("p", { class: "muted" }, "No change.");
  const attributes = { class: "part", role: "group", "aria-label": title };
  return el("div", attributes, el("h4", {}, title), content || none, more);
}

function lists(byChange) {
  const given = Object.entries(byChange).filter(([, names]) => names.length);
  return given.length > 0 && facts(given.map(([change, names]) => [change, chips(names)]));
}
