// One snapshot: its recipe and lineage, and what can be done to it.

import { post } from "./api.js";
import { el, fill, update } from "./dom.js";
import { ancestors, descendants, stateOf } from "./forest.js";
import { bytes, count, nameOf, number, place } from "./format.js";
import { badge, button, card, chips, askToConfirm, empty, facts } from "./widgets.js";
import { oneAtATime, problemBox } from "./widgets.js";

const MOST_RELATIVES = 40;
const TONES = { live: "warm", revoked: "bad", unavailable: "warn" };

/** The card that describes the selected snapshot, with its buttons. */
export class SnapshotDetails {
  #node;
  #onChanged;

  constructor(onChanged) {
    this.#onChanged = onChanged;
    this.heading = el("div", { class: "title" });
    this.content = el("div", { class: "stack" });
    this.outcome = el("div", { role: "status" });
    this.warm = button("Warm", () => this.#act("warm", "Warming…", "It is warm."));
    this.use = button("Run on it", () => (location.hash = `playground/${this.#node.snapshot.id}`));
    // One button for both, so that the focus has somewhere to stay.
    this.revoke = button("Revoke", () => this.#revokeOrReinstate());
    this.actions = el("div", { class: "actions" }, this.warm, this.use, this.revoke);
    this.exclusively = oneAtATime(() => [this.warm, this.revoke]);
    const parts = [this.heading, this.actions, this.outcome, this.content];
    this.element = card("Selected snapshot", null, el("div", { class: "body stack" }, parts));
    this.show(undefined);
  }

  show(node) {
    if (node?.snapshot.id !== this.#node?.snapshot.id) fill(this.outcome);
    this.#node = node;
    this.heading.hidden = this.actions.hidden = !node;
    if (!node) return update(this.content, empty("Select a snapshot for its recipe and lineage."));
    const { snapshot } = node;
    const state = stateOf(snapshot);
    this.warm.disabled = snapshot.state !== "ready" || snapshot.captured;
    this.use.disabled = snapshot.state !== "ready";
    this.revoke.textContent = state === "revoked" ? "Reinstate" : "Revoke";
    this.revoke.className = state === "revoked" ? "" : "danger";
    update(this.heading, el("h3", {}, nameOf(snapshot)), badge(state, TONES[state]));
    update(
      this.content,
      snapshot.reason && el("p", { class: "note" }, snapshot.reason),
      recipe(node),
      relatives("Ancestors", ancestors(node)),
      relatives("Descendants", descendants(node)),
    );
  }

  async #revokeOrReinstate() {
    const node = this.#node;
    if (node.snapshot.state === "revoked") {
      return this.#act("reinstate", "Reinstating…", "It is reinstated.");
    }
    const below = descendants(node).length;
    const whom = below ? `it and its ${count(below, "descendant")}` : "it";
    const consequence = `This ends the parents and workspaces of ${whom}, and refuses new runs.`;
    if (await askToConfirm(`Revoke ${nameOf(node.snapshot)}?`, consequence, "Revoke")) {
      await this.#act("revoke", "Revoking…", "It is revoked.", node);
    }
  }

  #act(action, meanwhile, done, { snapshot: { id } } = this.#node) {
    const say = (content) => id === this.#node?.snapshot.id && fill(this.outcome, content);
    return this.exclusively(async () => {
      say(el("p", { class: "muted" }, meanwhile));
      let outcome = el("p", { class: "muted" }, done);
      try {
        await post(`snapshots/${id}/${action}`);
      } catch (problem) {
        outcome = problemBox(problem);
      }
      await this.#onChanged();
      say(outcome);
    });
  }
}

function recipe({ snapshot, runs }) {
  const listed = (names) => names.length > 0 && chips(names);
  const parent = (each) => el("div", {}, `${place(each)}, ${bytes(each.memory_bytes)}`);
  const origin = snapshot.declared ? "declared in the ontology" : "made at run time";
  return facts([
    ["Id", el("code", {}, snapshot.id)],
    ["Other names", listed(snapshot.names.filter((name) => name !== snapshot.name))],
    ["Origin", snapshot.captured ? "a workspace's branch point" : origin],
    ["Owner", snapshot.owner],
    ["Policy", snapshot.policy],
    ["Imports", listed(snapshot.imports)],
    ["Packages", listed(snapshot.packages)],
    ["Setup", snapshot.has_setup && "has setup code"],
    ["Live on", snapshot.parents.length > 0 && snapshot.parents.map(parent)],
    ["Recent runs", runs !== null && number(runs)],
  ]);
}

function relatives(title, nodes) {
  const item = ({ snapshot }) => {
    const link = el("a", { href: `#snapshots/${snapshot.id}` }, nameOf(snapshot));
    return el("li", {}, link, el("span", { class: "muted" }, stateOf(snapshot)));
  };
  const more = nodes.length - MOST_RELATIVES;
  return el(
    "div",
    {},
    el("h4", {}, `${title} · ${number(nodes.length)}`),
    el("ol", { class: "pairs", "aria-label": title }, nodes.slice(0, MOST_RELATIVES).map(item)),
    more > 0 && el("p", { class: "muted" }, `and ${number(more)} more`),
  );
}
