// The pieces that several panels are made of.

import { Problem } from "./api.js";
import { el, fill, update } from "./dom.js";
import { number } from "./format.js";

const SHOWN_AT_FIRST = 100_000;

export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);

export const empty = (text) => el("p", { class: "empty" }, text);

export const field = (label, control) => el("label", { class: "field" }, label, control);

export const button = (label, onclick, kind) =>
  el("button", { type: "button", class: kind, onclick }, label);

export const chips = (names) =>
  el("span", { class: "chips" }, names.map((name) => el("span", { class: "chip" }, name)));

/** Builds a titled section. `controls` go in its head, after the title. */
export function card(title, controls, ...content) {
  const head = el("header", {}, el("h2", {}, title), controls);
  return el("section", { class: "card", "aria-label": title }, head, content);
}

/** Builds the head of an editor's card: what Ctrl+Enter does, and its buttons. */
export function toolbar(shortcut, ...buttons) {
  const hint = el("span", { class: "muted hint" }, `Ctrl+Enter ${shortcut}`);
  return el("div", { class: "actions toolbar" }, hint, buttons);
}

/** Builds the paragraph for a refusal's fix, with what is in backticks as code. */
export function fix(text) {
  const piece = (each, index) => (index % 2 ? el("code", {}, each) : each);
  return text && el("p", { class: "fix" }, text.split(/`([^`]+)`/).map(piece));
}

export function meter(share, tone = "") {
  const width = share > 0 ? `max(2px, ${Math.min(share, 1) * 100}%)` : "0";
  return el("span", { class: `meter ${tone}` }, el("span", { style: { width } }));
}

/** Builds a list from pairs of a label and a value. Those with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  const items = given.map(([label, value]) => [el("dt", {}, label), el("dd", {}, value)]);
  return el("dl", { class: "facts" }, items);
}

export function table(headings, rows, kind) {
  const cell = (content, column) => el("td", { "data-label": headings[column] }, content);
  return el(
    "table",
    { class: kind },
    el("thead", {}, el("tr", {}, headings.map((text) => el("th", { scope: "col" }, text)))),
    el("tbody", {}, rows.map((row) => el("tr", {}, row.map(cell)))),
  );
}

/** Builds a block of text. Megabytes take seconds to lay out, so a button shows the rest. */
export function textBlock(text, kind) {
  const block = el("pre", { class: kind, tabindex: 0 }, text.slice(0, SHOWN_AT_FIRST));
  if (text.length <= SHOWN_AT_FIRST) return block;
  const more = button(`Show all ${number(text.length)} characters`, () => {
    fill(block, text).focus();
    more.remove();
  });
  return [block, more];
}

/** Builds the box for a Problem. Any other error is a bug, and is thrown on. */
export function problemBox(problem, ...more) {
  if (!(problem instanceof Problem)) throw problem;
  const evidence = [problem.output, problem.error?.traceback].filter(Boolean).join("\n");
  return el(
    "div",
    { class: "problem", role: "alert" },
    el("strong", {}, problem.title),
    el("p", {}, problem.detail),
    fix(problem.fix),
    evidence && textBlock(evidence),
    more,
  );
}

/** Does the work, and shows in `place` why it was refused, or else nothing. */
export async function showingProblems(place, work) {
  try {
    await work();
    fill(place);
  } catch (problem) {
    update(place, problemBox(problem));
  }
}

/** Returns a function that runs one task at a time. `disabled` would drop the focus. */
export function oneAtATime(buttons) {
  let busy = false;
  const mark = (state) => {
    busy = state;
    for (const each of buttons()) each.setAttribute("aria-disabled", String(state));
  };
  return async (work) => {
    if (busy) return;
    mark(true);
    try {
      await work();
    } finally {
      mark(false);
    }
  };
}

/** Resolves to whether the user agreed. The focus starts on Cancel. */
export function askToConfirm(question, consequence, verb) {
  const dialog = el(
    "dialog",
    { "aria-labelledby": "question" },
    el("h2", { id: "question" }, question),
    el("p", {}, consequence),
    el(
      "div",
      { class: "actions" },
      button("Cancel", () => dialog.close()),
      button(verb, () => dialog.close("yes"), "danger"),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}
