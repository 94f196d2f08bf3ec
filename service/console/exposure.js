// The exposure panel: who holds a package now, and who has run with it. `#exposure/six<1.16` asks.

import { get, rowsOf } from "./api.js";
import { el, fill } from "./dom.js";
import { linkSnapshots, matchesWithAncestors, runsBySnapshot } from "./forest.js";
import { count, number } from "./format.js";
import { code, Listing, runLink, snapshotLink, time } from "./listing.js";
import { Tree } from "./tree.js";
import { card, field, oneAtATime, showingProblems } from "./widgets.js";

const MOST_RUNS = 2000;
// A tree with more snapshots than this starts with only the exposed ones.
const FITS_IN_SIGHT = 14;

export function exposurePanel() {
  const inputs = {
    package: el("input", { required: true, placeholder: "requests" }),
    version: el("input", { placeholder: "any, 2.31.0 or >=2,<2.32" }),
    since: el("input", { placeholder: "ever, 7d or 2026-01-31" }),
  };
  const submit = el("button", { class: "primary" }, "Find");
  const exclusively = oneAtATime(() => [submit]);
  const onsubmit = (event) => {
    event.preventDefault();
    find();
  };
  const form = el(
    "form",
    { class: "body fields question", onsubmit },
    field("Package", inputs.package),
    field("Version", inputs.version),
    field("Runs since", inputs.since),
    submit,
  );
  const problem = el("div");

  const holders = holdersTree();
  const owners = new Listing({
    title: "Who ran with it",
    noun: "row",
    nothing: "No run on record could import it.",
    columns: {
      Principal: (row) => el("strong", { title: row.iri }, row.principal),
      Version: (row) => row.version,
      Runs: (row) => number(Number(row.runs)),
    },
  });
  const workspaces = new Listing({
    title: "Open workspaces that hold it",
    noun: "workspace",
    nothing: "None does.",
    columns: { Workspace: (row) => code(row.id), Version: (row) => row.held },
  });
  const runs = new Listing({
    title: "Exposed runs",
    noun: "run",
    nothing: "There are none.",
    columns: {
      Run: (run) => runLink(run.execution),
      Started: (run) => time(run.startedAt),
      Principal: (run) => run.principal,
      Version: (run) => run.version,
      From: (run) => run.source,
      Snapshot: (run) => snapshotLink(run.id, run.snapshot),
      Workspace: (run) => code(run.workspace),
      Labels: (run) => run.labels,
    },
  });
  const aside = el("div", { class: "stack" }, owners.element, workspaces.element);
  const answer = el(
    "div",
    { class: "stack", hidden: true },
    el("div", { class: "columns with-aside" }, holders.element, aside),
    runs.element,
  );

  function find() {
    const given = Object.entries(inputs).map(([name, input]) => [name, input.value.trim()]);
    const { since, ...versions } = Object.fromEntries(given.filter(([, value]) => value));
    const overTime = since ? { ...versions, since } : versions;
    // An answer is shown whole or not at all, since a missing part would read as an all-clear.
    const ask = async () => {
      answer.hidden = true;
      const [snapshots, holding, summary, exposed] = await Promise.all([
        get("snapshots"),
        rowsOf("holders", versions),
        rowsOf("exposure_summary", overTime),
        rowsOf("exposure", { ...overTime, limit: MOST_RUNS }),
      ]);
      answer.hidden = false;
      holders.show(snapshots, holding, exposed);
      owners.show(summary);
      workspaces.show(holding.filter((row) => row.source === "workspace"));
      runs.show(exposed);
    };
    return exclusively(() => showingProblems(problem, ask));
  }

  function show(requirement) {
    if (!requirement) return;
    const [, name, specifier] = decodeURIComponent(requirement).match(/^([\w.-]*)(.*)$/s);
    inputs.package.value = name;
    inputs.version.value = specifier;
    inputs.since.value = "";
    find();
  }

  const question = card("Who is exposed to this package?", null, form, problem);
  return { element: el("div", { class: "stack exposure" }, question, answer), show };
}

/** Builds the card with the snapshot tree, in which those that hold the package are marked. */
function holdersTree() {
  let nodes = new Map();
  const tree = new Tree("holder", (id) => tree.select(id));
  const summary = el("span", { class: "muted grow" });
  const onlyExposed = el("input", { type: "checkbox", oninput: draw });

  function draw() {
    const isShown = (node) => !onlyExposed.checked || node.mark || node.runs;
    tree.show(nodes, matchesWithAncestors(nodes, isShown));
  }

  function show(snapshots, holding, exposed) {
    nodes = linkSnapshots(snapshots, runsBySnapshot(exposed));
    const held = holding.filter((row) => row.source !== "workspace");
    for (const row of held) if (nodes.has(row.id)) nodes.get(row.id).mark = `holds ${row.held}`;
    const hidden = held.filter((row) => !nodes.has(row.id)).length;
    const others = hidden ? `, of which you may not see ${number(hidden)}` : "";
    fill(summary, `held by ${count(held.length, "snapshot")}${others}`);
    onlyExposed.checked = nodes.size > FITS_IN_SIGHT;
    draw();
  }

  const headings = ["Snapshot", "State", "Memory", "Exposed runs listed"];
  const element = card(
    "Snapshots that hold it",
    [summary, el("label", { class: "check" }, onlyExposed, "Exposed only")],
    tree.headings(headings),
    tree.element,
  );
  return { element, show };
}
