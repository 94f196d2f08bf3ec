// The snapshots panel: the tree, and beside it the selected snapshot.

import { get, rowsOf } from "./api.js";
import { SnapshotDetails } from "./details.js";
import { el, fill } from "./dom.js";
import { linkSnapshots, matchesWithAncestors, runsBySnapshot } from "./forest.js";
import { bytes, count, number } from "./format.js";
import { Tree } from "./tree.js";
import { card, showingProblems } from "./widgets.js";

const RECENT_RUNS = 1000;

export function snapshotsPanel() {
  let snapshots = [];
  let runs = null;
  let nodes = new Map();
  let selected = null;
  let latest = 0;

  const tree = new Tree("snapshot", select);
  const details = new SnapshotDetails(refresh);
  const summary = el("span", { class: "muted grow" });
  const oninput = () => {
    tree.unfold();
    draw();
  };
  const search = el("input", {
    type: "search",
    placeholder: "Name, id or import",
    "aria-label": "Filter",
    oninput,
  });
  const liveOnly = el("input", { type: "checkbox", oninput });
  const [listProblem, runsProblem] = [el("div"), el("div")];
  const nothing = el("p", { class: "empty", hidden: true }, "No snapshot matches.");

  function matches({ snapshot }) {
    const { id, names, imports, packages, owner, live } = snapshot;
    const wanted = search.value.trim().toLowerCase();
    const has = (text) => text?.toLowerCase().includes(wanted);
    const fits = id.startsWith(wanted) || [...names, ...imports, ...packages, owner].some(has);
    return fits && (live || !liveOnly.checked);
  }

  function draw() {
    nodes = linkSnapshots(snapshots, runs);
    const kept = matchesWithAncestors(nodes, matches);
    const live = [...nodes.values()].filter((node) => node.snapshot.live);
    const held = bytes(live.reduce((sum, node) => sum + node.memory, 0));
    fill(summary, `${count(nodes.size, "snapshot")} · ${number(live.length)} live · ${held}`);
    nothing.hidden = kept.size > 0;
    tree.show(nodes, kept);
    details.show(nodes.get(selected));
  }

  function select(id) {
    selected = id;
    history.replaceState(null, "", `#snapshots/${id}`);
    tree.select(id);
    details.show(nodes.get(id));
  }

  /** Fetches each snapshot's count of runs. That needs a permission, so it may fail alone. */
  async function countRuns() {
    runs = runsBySnapshot(await rowsOf("recent", { limit: RECENT_RUNS }));
    if (snapshots.length) draw();
  }

  async function list() {
    const turn = ++latest;
    const listed = await get("snapshots");
    if (turn !== latest) return;
    snapshots = listed;
    draw();
  }

  function refresh() {
    const listed = showingProblems(listProblem, list);
    return Promise.all([listed, showingProblems(runsProblem, countRuns)]);
  }

  async function show(id) {
    const from = location.hash;
    const refreshed = refresh();
    if (!nodes.has(id)) await refreshed;
    if (!nodes.has(id) || location.hash !== from) return;
    select(id);
    tree.element.focus(); // the link that led here is gone, or hidden
  }

  const picture = card(
    "Snapshot tree",
    [summary, el("label", { class: "check" }, liveOnly, "Live only"), search],
    listProblem,
    tree.headings(["Snapshot", "State", "Memory", "Recent runs"]),
    nothing,
    tree.element,
    runsProblem,
  );
  const element = el("div", { class: "columns with-aside" }, picture, details.element);
  return { element, show, refresh };
}
