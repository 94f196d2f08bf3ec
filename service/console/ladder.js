// The ladder panel: each rung's availability, capabilities, reward and fix.

import { post } from "./api.js";
import { el, fill, update } from "./dom.js";
import { bytes, NONE, number } from "./format.js";
import { badge, card, chips, empty, facts, fix, meter, showingProblems, table } from "./widgets.js";

const HEADINGS = ["Rank", "Rung", "State", "Reward", "Parents", "Capabilities", "Detail and fix"];

export function ladderPanel() {
  const [problem, totals, nodes] = [el("div"), el("div", { class: "totals" }), el("div")];
  const rungs = el("div", {}, empty("Probing the rungs…"));

  async function load() {
    const status = await post("graph/sandbox", { action: "status" }).catch((refusal) => {
      if (!rungs.querySelector("table")) fill(rungs);
      throw refusal;
    });
    const ranked = Object.entries(status.rungs).sort(([, a], [, b]) => a.rank - b.rank);
    const rows = ranked.map(([name, rung]) => row(name, rung, status.pooled_parents[name]));
    update(totals, totalCards(status));
    update(rungs, table(HEADINGS, rows, "ladder"));
    update(nodes, status.nodes && nodesCard(status.nodes));
  }

  const refresh = () => showingProblems(problem, load);
  const order = "Of those that can serve a request, a lower rank and a higher reward go first.";
  const ladder = card("Rungs", el("span", { class: "muted" }, order), problem, rungs);
  return { element: el("div", { class: "stack" }, totals, ladder, nodes), show: refresh, refresh };
}

function totalCards({ rungs, pooled_parents, workspaces, running, waiting, memory }) {
  const all = Object.values(rungs);
  const total = (label, value) =>
    el("div", { class: "card" }, el("h4", {}, label), el("strong", {}, value));
  return [
    total("Rungs available", `${all.filter((rung) => rung.available).length} of ${all.length}`),
    total("Live parents", number(Object.values(pooled_parents).reduce((a, b) => a + b, 0))),
    total("Workspaces", number(workspaces)),
    total("Running", number(running)),
    total("Waiting", number(waiting)),
    total(`Memory, of ${bytes(memory.budget_bytes)}`, bytes(memory.held_bytes)),
  ];
}

function row(name, rung, parents) {
  const down = rung.enabled ? badge("unavailable", "warn") : badge("disabled");
  return [
    rung.rank,
    el("strong", {}, name),
    rung.available ? badge("available", "good") : down,
    el("span", { class: "figure" }, meter(rung.reward), el("span", {}, rung.reward.toFixed(2))),
    parents ?? NONE,
    rung.capabilities.length ? chips(rung.capabilities) : NONE,
    el("div", {}, el("p", {}, rung.detail), fix(rung.fix)),
  ];
}

function nodesCard(nodes) {
  const fact = ([key, value]) => [key.replaceAll("_", " "), asText(key, value)];
  const rows = Object.entries(nodes).map(([name, node]) => [
    el("strong", {}, name),
    facts(Object.entries(node).map(fact)),
  ]);
  return card("Nodes", null, table(["Node", "Status"], rows));
}

/** Returns any value that a node reports as one line of text. */
function asText(key, value) {
  if (value === null) return NONE;
  if (Array.isArray(value)) return value.map((each) => asText(key, each)).join(", ");
  if (typeof value !== "object") return key.endsWith("_bytes") ? bytes(value) : String(value);
  if ("available" in value) return value.available ? "available" : "unavailable";
  const parts = Object.entries(value).map(([name, each]) => `${name}: ${asText(name, each)}`);
  return parts.join(", ");
}
