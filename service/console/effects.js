// What an edit of the ontology changes.

import { el } from "./dom.js";
import { chips, facts, table, textBlock } from "./widgets.js";

/** Builds the report of an edit from the reply of `PUT /ontology`. */
export function effects(report) {
  const { changes, routes, snapshots, reasons, principals, bans, tokens, workspaces } = report;
  const chain = (rungs) => (rungs === null ? "no such policy" : rungs.join(" → ") || "no rung");
  const all = Object.entries(routes).map(([policy, { before, after }]) => [
    policy,
    chain(before),
    chain(after),
  ]);
  const changed = all.filter(([, before, after]) => before !== after);
  const why = Object.entries(reasons).map(([name, reason]) => `${name}: ${reason}`);
  const banRows = bans
    .filter(({ change }) => change !== "kept")
    .map(({ requirement, change, matches }) => [
      requirement,
      change,
      matches.length ? chips(matches) : "nothing that the service holds",
    ]);
  const tokenCounts = mapValues(tokens, (counts) =>
    Object.entries(counts).map(([name, count]) => `${count} of ${name}`),
  );
  const workspaceIds = mapValues(workspaces, (found) =>
    found.map(({ id, owner }) => `${id} of ${owner}`),
  );
  const notes = (texts) => texts.map((text) => el("p", { class: "note" }, text));
  const ifAny = (title, content) => content && section(title, content);
  return [
    ifAny("Warnings", report.warnings.length > 0 && notes(report.warnings)),
    section("Routes", changed.length > 0 && table(["Policy", "Before", "After"], changed)),
    ifAny("Bans", banRows.length > 0 && table(["Ban", "Change", "Matches"], banRows)),
    section("Snapshots", lists(snapshots), notes(why)),
    ifAny("Principals", lists(principals)),
    ifAny("Tokens", lists(tokenCounts)),
    ifAny("Workspaces", lists(workspaceIds)),
    section("Statements", changeTable(changes)),
  ];
}

/** Builds a table of the statements that `changes` remove and add. False if there are none. */
export function changeTable(changes) {
  const rows = changes.flatMap(({ subject, property, before, after }) => {
    const row = (change, values, others) => {
      const only = values.filter((value) => !others.includes(value));
      return only.length ? [[change, `${subject} ${property} ${only.join(", ")}`]] : [];
    };
    return [...row("removed", before, after), ...row("added", after, before)];
  });
  return rows.length > 0 && table(["Change", "Statement"], rows, "statements");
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

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value)]));
}

function lists(byChange) {
  const given = Object.entries(byChange).filter(([, names]) => names.length);
  return given.length > 0 && facts(given.map(([change, names]) => [change, chips(names)]));
}
