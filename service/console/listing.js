// What the panels that list things share: a card with a table, and its usual cells.

import { el, fill, update } from "./dom.js";
import { count, number, shortId } from "./format.js";
import { askToConfirm, badge, button, card, empty, showingProblems, table } from "./widgets.js";

const MOST_ROWS = 200;
const STATUS_TONES = { ok: "good", running: "warm", error: "warn" };

/** A card that lists things of one kind, or says why it cannot. */
export class Listing {
  #latest = 0;

  /** `columns` has, under each heading, the function that makes its cell from an item. */
  constructor({ title, noun, nothing, columns, controls }) {
    Object.assign(this, { noun, nothing, columns });
    this.summary = el("span", { class: "muted grow" });
    this.problem = el("div");
    this.refusal = el("div");
    this.content = el("div", { class: "listing", tabindex: 0 });
    this.element = card(title, [this.summary, controls], this.problem, this.refusal, this.content);
  }

  /** Shows what `fetch` resolves to, unless a later call has overtaken it. */
  load(fetch) {
    const turn = ++this.#latest;
    return showingProblems(this.problem, async () => {
      try {
        const items = await fetch();
        if (turn === this.#latest) this.show(items);
      } catch (problem) {
        fill(this.summary);
        fill(this.content); // an old list would pass for the present one
        throw problem;
      }
    });
  }

  /** Shows a list of items, under its `warnings` if it has any. */
  show(items) {
    const cut = items.length > MOST_ROWS ? `the first ${number(MOST_ROWS)} of ` : "";
    const cells = (item) => Object.values(this.columns).map((cell) => cell(item));
    const rows = items.slice(0, MOST_ROWS).map(cells);
    update(this.summary, cut + count(items.length, this.noun));
    update(
      this.content,
      warnings(items.warnings),
      rows.length ? table(Object.keys(this.columns), rows) : empty(this.nothing),
    );
  }

  /** Builds a row's button, which asks before it calls `act`. */
  action(verb, question, consequence, act) {
    const onclick = async () => {
      if (await askToConfirm(question, consequence, verb)) await showingProblems(this.refusal, act);
    };
    return button(verb, onclick, "danger small");
  }
}

export const warnings = (sentences = []) =>
  sentences.map((text) => el("p", { class: "note" }, text));

export const code = (text) => text && el("code", {}, text);

export const statusBadge = (status) => badge(status, STATUS_TONES[status] ?? "bad");

export const runLink = (id) => el("a", { class: "mono", href: `#runs/${id}` }, shortId(id));

export const snapshotLink = (id, name) =>
  id && el("a", { class: name ? null : "mono", href: `#snapshots/${id}` }, name || shortId(id));

/** Builds a time in the browser's zone, with the service's own text as its tooltip. */
export function time(text) {
  const local = text && new Date(text).toLocaleString("sv"); // which is written as in ISO 8601
  return text && el("time", { datetime: text, title: text }, local);
}
