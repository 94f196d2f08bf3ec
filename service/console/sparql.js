// The SPARQL panel: any query, with the named ones as starting points.

import { get, namedQuery, sparql } from "./api.js";
import { el, fill } from "./dom.js";
import { Editor } from "./editor.js";
import { count, number } from "./format.js";
import { warnings } from "./listing.js";
import { button, card, empty, field, oneAtATime, problemBox } from "./widgets.js";
import { showingProblems, table, textBlock, toolbar } from "./widgets.js";

const NAMESPACE = "urn:warmgraph:";
const MOST_ROWS = 1000;
const OWN = {
  name: "Your own",
  question: "Any query. The usual prefixes are predeclared.",
  variables: [],
  text: `SELECT ?name ?state ?depth WHERE {
  ?snapshot a :WarmSnapshot ; :name ?name ; :state ?state ; :depth ?depth .
}
ORDER BY ?depth ?name
`,
};

export function sparqlPanel() {
  const edits = new Map();
  let query = OWN;
  let inputs = new Map();

  const editor = new Editor("Query", { onSubmit: run, onInput: edited });
  const library = el("div", { class: "library" });
  const libraryProblem = el("div");
  const values = el("div", { class: "body fields" });
  const runButton = button("Run", run, "primary");
  const reset = button("Reset", () => {
    edits.delete(query);
    choose(query);
    editor.area.focus();
  });
  const exclusively = oneAtATime(() => [runButton]);
  const status = el("span", { class: "muted", role: "status" });
  const answer = el("div", {}, empty("Run the query to see its answer."));

  function edited() {
    edits.set(query, editor.text);
    reset.disabled = editor.text === query.text;
  }

  function choose(chosen) {
    query = chosen;
    editor.text = edits.get(query) ?? query.text;
    edited();
    const onkeydown = (event) => event.key === "Enter" && run();
    const input = ({ name, description }) =>
      el("input", { placeholder: description, value: inputs.get(name)?.value, onkeydown });
    inputs = new Map(query.variables.map((variable) => [variable.name, input(variable)]));
    const label = ({ name, optional }) => `$${name}${optional ? " (optional)" : ""}`;
    fill(values, query.variables.map((each) => field(label(each), inputs.get(each.name))));
    for (const each of library.querySelectorAll("button")) {
      each.setAttribute("aria-pressed", String(each.value === query.name));
    }
  }

  function entry(each) {
    const attributes = {
      type: "button",
      value: each.name,
      "aria-pressed": String(each === query),
      onclick: () => choose(each),
    };
    return el("button", attributes, el("strong", {}, each.name), el("span", {}, each.question));
  }

  function run() {
    return exclusively(async () => {
      const { text } = editor;
      const given = [...inputs].map(([name, input]) => [name, input.value]);
      const isUsed = ([name, value]) => value && text.includes(`$${name}`);
      const filled = Object.fromEntries(given.filter(isUsed));
      fill(status, "Running…");
      try {
        // By name where it can be, because the service then takes a snapshot's name for its id.
        const isNamed = query !== OWN && text === query.text;
        const reply = await (isNamed ? namedQuery(query.name, filled) : sparql(text, filled));
        const [summary, content] = renderAnswer(reply);
        fill(status, summary);
        fill(answer, warnings(reply.warnings), content);
      } catch (problem) {
        fill(status);
        fill(answer, problemBox(problem));
        const [, line, column] = problem.detail.match(/at line (\d+), column (\d+)/) ?? [];
        if (line && text === editor.text) editor.pointAt(Number(line), Number(column));
      }
    });
  }

  async function show() {
    if (library.children.length > 1) return;
    await showingProblems(libraryProblem, async () => {
      const all = await get("queries");
      const listed = (internal) => all.filter((each) => each.internal === internal).map(entry);
      const planners = el("details", {}, el("summary", {}, "The planner's own"), listed(true));
      fill(library, entry(OWN), listed(false), planners);
    });
  }

  fill(library, entry(OWN));
  choose(OWN);
  const element = el(
    "div",
    { class: "columns sparql" },
    card("Named queries", null, libraryProblem, library),
    el(
      "div",
      { class: "stack" },
      card("SPARQL", toolbar("runs", reset, runButton), editor.element, values),
      card("Answer", status, answer),
    ),
  );
  return { element, show };
}

/** Returns a summary of an answer, and the element that shows it. */
function renderAnswer({ turtle, boolean, head, results }) {
  const plain = (text) => el("div", { class: "body" }, textBlock(text));
  if (turtle !== undefined) return ["a graph", turtle ? plain(turtle) : empty("No triples.")];
  if (boolean !== undefined) return ["yes or no", plain(String(boolean))];
  const all = results.bindings;
  const rows = all.slice(0, MOST_ROWS).map((row) => head.vars.map((name) => cell(row[name])));
  const cut = all.length > MOST_ROWS ? `the first ${number(MOST_ROWS)} of ` : "";
  const content = el("div", { class: "answer", tabindex: 0 }, table(head.vars, rows));
  return [cut + count(all.length, "row"), all.length ? content : empty("Nothing matches.")];
}

function cell(term) {
  if (term?.type === "uri") {
    const { value } = term;
    const isOurs = value.startsWith(NAMESPACE);
    return el("span", { class: "iri" }, isOurs ? `:${value.slice(NAMESPACE.length)}` : `<${value}>`);
  }
  if (term?.type === "bnode") return `_:${term.value}`;
  return typeof term?.value === "object" ? JSON.stringify(term.value) : term?.value;
}
