// The picture of the snapshot tree. Only the rows in sight are drawn, however many there are.

import { el, fill, svg, update } from "./dom.js";
import { ancestors, stateOf } from "./forest.js";
import { bytes, nameOf, NONE, number } from "./format.js";
import { badge, meter } from "./widgets.js";

const ROW = 30;
const MARGIN = 22;
const WIDEST_STEP = 30;
const SPARE_ROWS = 12;

export class Tree {
  #nodes = new Map();
  #kept = new Set();
  #folded = new Set();
  #rows = [];
  #most = { memory: 0, runs: 0 };
  #selected = null;
  #idPrefix;
  #onSelect;

  /** `idPrefix` keeps its rows' ids apart from another tree's. A node's `mark` highlights it. */
  constructor(idPrefix, onSelect) {
    this.#idPrefix = idPrefix;
    this.#onSelect = onSelect;
    this.edges = svg("svg", { class: "edges", "aria-hidden": "true" });
    this.items = el("div", { role: "none" });
    this.sheet = el("div", { class: "sheet", role: "none" }, this.items, this.edges);
    this.element = el("div", {
      class: "tree",
      role: "tree",
      tabindex: 0,
      "aria-label": "Snapshots",
      onscroll: () => this.#draw(),
      onclick: (event) => this.#clicked(event),
      onkeydown: (event) => this.#pressed(event),
    });
    this.element.append(this.sheet);
    new ResizeObserver(() => requestAnimationFrame(() => this.#draw())).observe(this.element);
  }

  /** Draws the tree of `nodes`, with only those in the set `kept`. */
  show(nodes, kept) {
    this.#nodes = nodes;
    this.#kept = kept;
    const most = (key) => [...nodes.values()].reduce((top, each) => Math.max(top, each[key]), 0);
    this.#most = { memory: most("memory"), runs: most("runs") };
    this.#layOut();
  }

  /** Builds the row of headings that goes above the tree. */
  headings(texts) {
    const cells = texts.map((text) => el("span", {}, text));
    return el("div", { class: "row headings", "aria-hidden": "true" }, cells);
  }

  unfold() {
    this.#folded.clear();
  }

  /** Selects a snapshot, and unfolds and scrolls until it is in sight. */
  select(id) {
    this.#selected = id;
    for (const each of ancestors(this.#nodes.get(id))) this.#folded.delete(each.snapshot.id);
    this.#layOut();
    const row = this.#current();
    if (!row) return;
    const { scrollTop, clientHeight } = this.element;
    const lowest = (row.index + 1) * ROW - clientHeight;
    this.element.scrollTop = Math.min(Math.max(scrollTop, lowest), row.index * ROW);
    this.#draw();
  }

  #current() {
    return this.#rows.find((row) => row.id === this.#selected);
  }

  #layOut() {
    const rows = [];
    const visit = (siblings, above) => {
      siblings.forEach((node, position) => {
        const { id } = node.snapshot;
        const children = node.children.filter((child) => this.#kept.has(child));
        const row = { id, node, above, position, index: rows.length, among: siblings.length };
        row.isOpen = children.length ? !this.#folded.has(id) : null;
        rows.push(row);
        if (row.isOpen) visit(children, row);
      });
    };
    visit([...this.#nodes.values()].filter((node) => !node.parent && this.#kept.has(node)));
    this.#rows = rows;
    this.sheet.style.height = `${rows.length * ROW}px`;
    this.#draw();
  }

  #draw() {
    const { scrollTop, clientHeight, clientWidth } = this.element;
    const first = Math.max(Math.floor(scrollTop / ROW) - SPARE_ROWS, 0);
    const last = Math.ceil((scrollTop + clientHeight) / ROW) + SPARE_ROWS;
    // A deep tree takes smaller steps, so that the names keep their room.
    const deepest = this.#rows.reduce((most, row) => Math.max(most, row.node.depth), 1);
    const step = Math.min(WIDEST_STEP, (clientWidth * 0.25) / deepest);
    const x = (row) => MARGIN + Math.round(row.node.depth * step);
    const y = (row) => (row.index + 0.5) * ROW;

    const current = this.#current();
    const inSight = this.#rows.slice(first, last);
    const drawn = current && !inSight.includes(current) ? [...inSight, current] : inSight;
    update(this.items, drawn.map((row) => this.#item(row, x(row))));
    const active = current && `${this.#idPrefix}-${current.id}`;
    if (active) this.element.setAttribute("aria-activedescendant", active);
    else this.element.removeAttribute("aria-activedescendant");

    const edge = (row) => {
      const bend = Math.min(10, x(row) - x(row.above));
      const top = Math.max(y(row.above), first * ROW - ROW);
      const bottom = Math.min(y(row), last * ROW + ROW);
      return `M${x(row.above)} ${top}V${bottom - bend}q0 ${bend} ${bend} ${bend}H${x(row)}`;
    };
    // Of the edges that end out of sight, a last child's covers those of its siblings.
    const crosses = (row) =>
      row.above?.index < last &&
      row.index >= first &&
      (row.index < last || row.position === row.among - 1);
    const lineage = [];
    for (let row = current; row?.above; row = row.above) {
      if (row.index >= first && row.above.index < last) lineage.push(row);
    }
    fill(
      this.edges,
      svg("path", { d: this.#rows.filter(crosses).map(edge).join("") }),
      svg("path", { class: "lineage", d: lineage.map(edge).join("") }),
      inSight.map((row) => this.#dot(row.node, x(row), y(row))),
    );
  }

  /** Builds a snapshot's dot. The area of a live one's grows with its memory. */
  #dot({ snapshot, memory }, cx, cy) {
    const r = snapshot.live ? 4.5 + 4.5 * Math.sqrt(memory / (this.#most.memory || 1)) : 4.5;
    return svg("circle", { class: `dot ${stateOf(snapshot)}`, cx, cy, r });
  }

  #item({ id, node, index, position, among, isOpen }, x) {
    const { snapshot, memory, runs, mark } = node;
    const state = stateOf(snapshot);
    const adds = snapshot.captured ? ["branch point"] : [...snapshot.packages, ...snapshot.imports];
    const figure = (text, share, tone) =>
      el("span", { class: "figure" }, meter(share, tone), el("span", {}, text));
    return el(
      "div",
      {
        id: `${this.#idPrefix}-${id}`,
        class: `row ${state} ${mark ? "marked" : ""}`,
        role: "treeitem",
        "data-index": index,
        "aria-level": node.depth + 1,
        "aria-posinset": position + 1,
        "aria-setsize": among,
        "aria-selected": String(id === this.#selected),
        "aria-expanded": isOpen === null ? null : String(isOpen),
        style: { top: `${index * ROW}px`, height: `${ROW}px` },
      },
      el(
        "span",
        { class: "label", style: { paddingLeft: `${x + 16}px` } },
        el("bdi", { class: snapshot.name ? "name" : "name mono" }, nameOf(snapshot)),
        isOpen !== null && el("span", { class: "fold", title: isOpen ? "Fold" : "Unfold" }),
        mark && badge(mark, "bad"),
        el("span", { class: "adds" }, adds.join(", ")),
        snapshot.owner && el("bdi", { class: "owner" }, snapshot.owner),
      ),
      el("span", { class: "state" }, state),
      figure(snapshot.live ? bytes(memory) : NONE, memory / this.#most.memory, "warm"),
      figure(runs ? number(runs) : NONE, runs / this.#most.runs),
    );
  }

  #fold(row) {
    if (!this.#folded.delete(row.id)) this.#folded.add(row.id);
    this.#layOut();
  }

  #clicked({ target }) {
    const row = this.#rows[target.closest(".row")?.dataset.index];
    if (!row) return;
    if (target.matches(".fold")) this.#fold(row);
    this.#onSelect(row.id);
  }

  #pressed(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || !this.#rows.length) return;
    const row = this.#current();
    const at = row?.index ?? -1;
    const page = Math.floor(this.element.clientHeight / ROW) - 1;
    const to = {
      ArrowDown: at + 1,
      ArrowUp: at - 1,
      ArrowRight: row?.isOpen ? at + 1 : at,
      ArrowLeft: row?.isOpen ? at : (row?.above?.index ?? at),
      PageDown: at + page,
      PageUp: at - page,
      Home: 0,
      End: Infinity,
    }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    if (event.key === (row?.isOpen ? "ArrowLeft" : "ArrowRight") && row?.isOpen != null) {
      this.#fold(row);
    }
    this.#onSelect(this.#rows[Math.max(Math.min(to, this.#rows.length - 1), 0)].id);
  }
}
