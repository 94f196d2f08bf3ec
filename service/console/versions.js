// The versions panel: each ontology that was applied, what it changed, and going back to it.

import { get, request } from "./api.js";
import { el, fill } from "./dom.js";
import { changeTable, effects } from "./effects.js";
import { NONE, shortId } from "./format.js";
import { code, Listing, time } from "./listing.js";
import { askToConfirm, badge, button, card, empty, oneAtATime, problemBox } from "./widgets.js";
import { textBlock } from "./widgets.js";

export function versionsPanel() {
  let all = [];
  const versions = new Listing({
    title: "Versions of the ontology",
    noun: "version",
    nothing: "None has been kept.",
    columns: {
      Version: ({ number, current }) => [
        el("a", { href: `#versions/${number}` }, `Version ${number}`),
        current && [" ", badge("serving", "good")],
      ],
      Applied: (each) => time(each.time),
      By: (each) => each.author ?? NONE,
      How: (each) => each.source,
      Changes: (each) => each.changes.length,
      Tag: (each) => code(shortId(each.tag)),
    },
  });
  const selected = el("div", { class: "body stack" }, empty("Select a version."));

  async function fetchVersions() {
    all = (await get("ontology/versions")).versions;
    return all;
  }

  const refresh = () => versions.load(fetchVersions);

  async function show(number) {
    await refresh();
    const version = all.find((each) => String(each.number) === number);
    if (version) fill(selected, versionDetails(version, refresh));
  }

  const aside = card("Selected version", null, selected);
  const element = el("div", { class: "columns versions" }, versions.element, aside);
  return { element, show, refresh };
}

/** Builds a version's changes, and the buttons that read it and restore it. */
function versionDetails({ number, tag, changes }, onRestored) {
  const path = `ontology/versions/${tag}`;
  const outcome = el("div", { class: "stack" });
  const status = el("span", { class: "status", role: "status" });
  // The ontology that the dry run was made against. The restore is refused if that has changed.
  let previewed = null;

  const act = (work) => () =>
    exclusively(async () => {
      fill(status);
      fill(outcome, await work().catch(problemBox));
    });

  async function readText() {
    return textBlock((await request("GET", path)).text);
  }

  async function dryRun() {
    const { text, headers } = await request("POST", `${path}/restore?dry_run=true`);
    previewed = headers.get("ETag");
    fill(status, badge("what restoring it would change"));
    return effects(JSON.parse(text));
  }

  async function restore() {
    fill(outcome, await dryRun());
    const effect = "It replaces the ontology that is serving, with the effects that are listed.";
    if (!(await askToConfirm(`Restore version ${number}?`, effect, "Restore"))) {
      return [...outcome.childNodes];
    }
    const headers = { "If-Match": previewed };
    const { text } = await request("POST", `${path}/restore`, { headers });
    await onRestored();
    fill(status, badge("restored", "good"));
    return effects(JSON.parse(text));
  }

  const buttons = [
    button("Text", act(readText)),
    button("Dry run", act(dryRun)),
    button("Restore", act(restore), "danger"),
  ];
  const exclusively = oneAtATime(() => buttons);
  const changed = changes.length ? changeTable(changes) : el("p", { class: "muted" }, "Nothing.");
  return [
    el("h3", {}, `Version ${number}`),
    el("div", { class: "part" }, el("h4", {}, "What it changed"), changed),
    el("div", { class: "actions" }, buttons, status),
    outcome,
  ];
}
