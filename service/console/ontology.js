// The ontology panel. Nothing but Discard replaces text that has not been applied.

import { request } from "./api.js";
import { el, fill } from "./dom.js";
import { Editor } from "./editor.js";
import { difference, effects } from "./effects.js";
import { badge, button, card, askToConfirm, empty, oneAtATime, problemBox } from "./widgets.js";
import { showingProblems, toolbar } from "./widgets.js";

const HINT = "A dry run checks the text and shows what it would change.";

export function ontologyPanel({ name }) {
  const draftKey = `warmgraph.ontology.${name}`;
  // The service's version from which the text was edited: `{text, etag}`.
  let base = null;

  const editor = new Editor("Turtle", { onSubmit: () => submit(true), onInput: edited });
  const state = el("span", { class: "status" });
  const verdict = el("span", { class: "status", role: "status" });
  const loadProblem = el("div");
  const report = el("div", { class: "body stack" }, empty(HINT));
  const buttons = [
    button("Discard", discard),
    button("Dry run", () => submit(true)),
    button("Apply", () => submit(false), "primary"),
  ];
  const exclusively = oneAtATime(() => buttons);

  const hasDraft = () => base !== null && editor.text !== base.text;

  /** Updates the buttons and the badge, and keeps unapplied text through a reload. */
  function syncDraft() {
    editor.area.readOnly = base === null;
    for (const each of buttons) each.disabled = base === null;
    fill(state, hasDraft() && badge("edited", "warn"));
    try {
      if (hasDraft()) sessionStorage.setItem(draftKey, JSON.stringify({ base, text: editor.text }));
      else sessionStorage.removeItem(draftKey);
    } catch {
      // Too large to keep. The page still asks before it is left.
    }
  }

  function edited() {
    syncDraft();
    if (verdict.hasChildNodes()) fill(verdict, badge("for an earlier text"));
  }

  /** Makes `version` the service's text from which the edit starts. */
  function adopt(version, text = version.text) {
    base = version;
    editor.text = text;
    syncDraft();
  }

  async function fetchOntology() {
    const { text, headers } = await request("GET", "ontology");
    // A text area turns every line end into \n.
    return { text: text.replace(/\r\n?/g, "\n"), etag: headers.get("ETag") };
  }

  function show() {
    return showingProblems(loadProblem, async () => {
      const before = base;
      const current = await fetchOntology();
      if (base === before && !hasDraft()) adopt(current);
    });
  }

  async function discard() {
    const loss = "The editor goes back to the ontology that the service has now.";
    if (hasDraft() && !(await askToConfirm("Discard your edits?", loss, "Discard"))) return;
    const { text } = editor;
    await exclusively(() =>
      showingProblems(loadProblem, async () => {
        const current = await fetchOntology();
        if (editor.text !== text) return;
        adopt(current);
        fill(verdict);
        fill(report, empty(HINT));
      }),
    );
  }

  function submit(isDry) {
    if (base === null) return;
    return exclusively(async () => {
      const { text } = editor;
      const headers = { "Content-Type": "text/turtle", "If-Match": base.etag };
      fill(verdict, badge(isDry ? "checking" : "applying"));
      fill(report);
      try {
        const reply = await request("PUT", `ontology?dry_run=${isDry}`, { headers, body: text });
        if (!isDry) base = { text, etag: reply.headers.get("ETag") };
        syncDraft();
        fill(verdict, badge(isDry ? "valid, not applied" : "applied", "good"));
        fill(report, effects(JSON.parse(reply.text)));
        if (isDry && editor.text !== text) edited();
      } catch (problem) {
        const isStale = problem.status === 412;
        fill(report, isStale ? await conflictBox(problem) : refusalBox(problem, text));
        fill(verdict, badge("refused", "bad"));
      }
    });
  }

  function refusalBox(problem, text) {
    const { line, column } = problem;
    const point = () => editor.pointAt(line, column);
    if (line && editor.text === text) point();
    return problemBox(problem, line && button(`Go to line ${line}`, point));
  }

  async function conflictBox(problem) {
    const theirs = await fetchOntology().catch(() => null);
    if (!theirs) return problemBox(problem);
    problem.fix = "Copy what you want of these changes into your text, which is kept. Then go on.";
    const goOn = () => {
      adopt(theirs, editor.text);
      editor.area.focus();
      submit(true);
    };
    return problemBox(problem, difference(base.text, theirs.text), [
      button("Go on with my text", goOn),
    ]);
  }

  const draft = JSON.parse(sessionStorage.getItem(draftKey));
  if (draft) adopt(draft.base, draft.text);
  else syncDraft();

  const element = el(
    "div",
    { class: "columns with-aside ontology" },
    card("Ontology", [state, toolbar("makes a dry run", buttons)], loadProblem, editor.element),
    card("Effects", verdict, report),
  );
  return { element, show, hasDraft };
}
