// The runs panel: the latest runs, and why the selected one went to its rung.

import { rowsOf } from "./api.js";
import { el, fill } from "./dom.js";
import { duration, NONE } from "./format.js";
import { code, Listing, runLink, snapshotLink, statusBadge, time } from "./listing.js";
import { badge, card, empty, facts, problemBox } from "./widgets.js";

const LATEST = 200;
const TONES = { chosen: "good", failed: "bad" };

const took = ({ startedAt, endedAt }) =>
  endedAt ? duration(new Date(endedAt) - new Date(startedAt)) : NONE;

export function runsPanel() {
  let selected = null;
  const runs = new Listing({
    title: "Latest runs",
    noun: "run",
    nothing: "Nothing has run yet.",
    columns: {
      Run: (run) => runLink(run.execution),
      Started: (run) => time(run.startedAt),
      Status: (run) => statusBadge(run.status),
      Principal: (run) => run.principal,
      Snapshot: (run) => snapshotLink(run.id, run.snapshot),
      Rung: (run) => run.rung,
      Took: took,
      Labels: (run) => run.labels,
    },
  });
  const why = el("div", { class: "body stack" }, empty("Select a run to see why it went there."));

  async function explain(id) {
    selected = id;
    let content;
    try {
      content = explanation(id, await rowsOf("why", { execution: id }));
    } catch (problem) {
      content = problemBox(problem);
    }
    if (id === selected) fill(why, content);
  }

  const refresh = () => runs.load(() => rowsOf("recent", { limit: LATEST }));
  const show = (id) => Promise.all([refresh(), id && explain(id)]);
  const aside = card("Route taken", null, why);
  return { element: el("div", { class: "columns with-aside" }, runs.element, aside), show, refresh };
}

function explanation(id, rungs) {
  if (!rungs.length) return empty("The history has no such run.");
  const verdict = ({ rung, outcome, reason }) =>
    el(
      "li",
      {},
      el("strong", {}, rung),
      badge(outcome, TONES[outcome]),
      el("span", { class: "muted" }, reason),
    );
  const [{ policy, needs }] = rungs;
  return [
    facts([
      ["Run", code(id)],
      ["Policy", policy],
      ["Needs", needs],
    ]),
    el("ol", { class: "verdicts" }, rungs.map(verdict)),
  ];
}
