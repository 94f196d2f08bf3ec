// The playground panel: run code, and see its output and its route.

import { get, post } from "./api.js";
import { el, fill, update } from "./dom.js";
import { Editor } from "./editor.js";
import { duration } from "./format.js";
import { outputsOf } from "./outputs.js";
import { routing } from "./routing.js";
import { badge, button, card, empty, field, oneAtATime, problemBox, toolbar } from "./widgets.js";

const EXAMPLE = `import statistics

samples = [2.1, 1.9, 2.4, 2.0, 2.2]
print("mean", statistics.mean(samples))
statistics.stdev(samples)
`;
const MOST_SUGGESTIONS = 200;

export function playgroundPanel(principal) {
  let running = null;

  const editor = new Editor("Code", { onSubmit: run });
  editor.text = EXAMPLE;
  const policy = el("select");
  const names = el("datalist", { id: "snapshot-names" });
  const snapshot = el("input", { list: names.id, placeholder: "auto" });
  const packages = el("input", { placeholder: "six tabulate>=0.9" });
  const timeout = el("input", { type: "number", min: 0, step: "any", placeholder: "default" });
  const runButton = button("Run", run, "primary");
  const planButton = button("Plan", planOnly);
  const stop = button("Stop", () => running?.abort());
  stop.disabled = true;
  const exclusively = oneAtATime(() => [runButton, planButton]);
  const status = el("span", { class: "status", role: "status" });
  const output = el("div", { class: "body stack" }, empty("Run the code to see its output."));
  const route = el("div", { class: "body stack" }, empty("Run or plan it to see its route."));

  function requestBody() {
    const wanted = packages.value.split(/\s+/).filter(Boolean);
    return {
      code: editor.text,
      policy: policy.value || undefined,
      snapshot: snapshot.value || undefined,
      packages: wanted.length ? wanted : undefined,
      timeout_s: timeout.value ? Number(timeout.value) : undefined,
    };
  }

  async function explain(plan, reply) {
    const id = (reply ?? plan).snapshot;
    const described = id && (await get(`snapshots/${id}`).catch(() => ({ id })));
    fill(route, routing(plan, reply, described));
  }

  function planOnly() {
    return exclusively(async () => {
      fill(route, empty("Planning…"));
      const refused = (problem) => fill(route, problemBox(problem));
      await post("plan", requestBody()).then(explain, refused);
    });
  }

  function run() {
    return exclusively(async () => {
      const body = requestBody();
      running = new AbortController();
      stop.disabled = false;
      fill(status, badge("running"));
      fill(output, empty("Running…"));
      fill(route);
      try {
        // The plan goes first, because the run changes what is warm.
        const plan = await post("plan", body, running.signal).catch(() => null);
        const reply = await post("execute", body, running.signal);
        fill(output, outputsOf(reply));
        await explain(plan, reply);
        fill(status, statusBadges(reply));
      } catch (problem) {
        fill(status);
        fill(output, problemBox(problem));
        fill(route, empty("There is no route to show."));
      } finally {
        if (document.activeElement === stop) runButton.focus();
        stop.disabled = true;
      }
    });
  }

  /** Fills the menu of policies. With none chosen, a snapshot's own policy applies. */
  function offerPolicies({ policies, default_policy }) {
    const chosen = policy.value;
    const option = (value, label = value) => el("option", { value }, label);
    const named = policies.map((name) => option(name));
    update(policy, option("", `auto (${default_policy})`), named);
    policy.value = policies.includes(chosen) ? chosen : "";
  }

  function suggest(snapshots) {
    const usable = snapshots.filter((each) => each.state === "ready").flatMap((each) => each.names);
    fill(names, usable.slice(0, MOST_SUGGESTIONS).map((value) => el("option", { value })));
  }

  function show(id) {
    if (id) snapshot.value = id;
    // An edit of the ontology may have changed either. If the service is down, a run will say so.
    get("whoami").then(offerPolicies, () => {});
    get("snapshots").then(suggest, () => {});
  }

  offerPolicies(principal);
  const options = el(
    "div",
    { class: "body fields" },
    field("Policy", policy),
    field("Snapshot", snapshot),
    field("Packages", packages),
    field("Timeout (s)", timeout),
    names,
  );
  const element = el(
    "div",
    { class: "columns playground" },
    card("Snippet", toolbar("runs", stop, planButton, runButton), editor.element, options),
    card("Output", status, output),
    card("Route", null, route),
  );
  return { element, show };
}

function statusBadges({ status, exit_code, timings }) {
  const code = exit_code ? `exit code ${exit_code} · ` : "";
  const took = el("span", { class: "muted" }, code + duration(timings.total_ms));
  return [badge(status, status === "ok" ? "good" : "bad"), took];
}
