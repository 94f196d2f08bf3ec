// Why a snippet went where it did: the plan, and what the run then made of it.

import { el } from "./dom.js";
import { bytes, duration, place, shortId } from "./format.js";
import { badge, chips, facts } from "./widgets.js";

const PHASES = ["plan", "queue", "warm", "run"];

/** Builds the account of a route. Either of `plan` and `reply` may be missing. */
export function routing(plan, reply, snapshot) {
  const link = snapshot && el("a", { href: `#snapshots/${snapshot.id}` }, [
    snapshot.name ?? shortId(snapshot.id),
  ]);
  const { cpu_ms, peak_memory_bytes } = reply?.usage ?? {};
  return [
    facts([
      ["Rung", el("strong", {}, place(reply ?? plan))],
      ["Snapshot", link ?? (!reply && "one to be made, once its packages are installed")],
      ["Start", reply && (reply.warm ? badge("warm", "warm") : badge("waited for a warm-up"))],
      ["Imports", plan?.imports.length > 0 && chips(plan.imports)],
      ["Time", reply && timings(reply.timings)],
      ["Usage", reply && `CPU ${duration(cpu_ms)} · peak memory ${bytes(peak_memory_bytes)}`],
    ]),
    plan && rungVerdicts(plan, reply),
  ];
}

function timings(spent) {
  const ms = (phase) => spent[`${phase}_ms`];
  const share = (phase) => el("span", { class: phase, style: { flexGrow: ms(phase) * 1000 } });
  const key = (phase) => el("span", { class: phase }, `${phase} ${duration(ms(phase))}`);
  return [
    el("div", { class: "phases", "aria-hidden": "true" }, PHASES.map(share)),
    el("div", { class: "legend" }, PHASES.map(key)),
  ];
}

/** Lists each rung with its verdict. The reply overrules the plan, which may be stale. */
function rungVerdicts({ rung: first, chain, rejected }, reply) {
  const chosen = reply?.rung ?? first;
  const at = chain.findIndex((step) => step.rung === chosen);
  const item = (rung, verdict, why) =>
    el(
      "li",
      {},
      el("strong", {}, rung),
      rung === chosen ? badge("chosen", "good") : badge(verdict),
      el("span", { class: "muted" }, why),
    );
  const capable = chain.map(({ rung, score }, index) => {
    const why = `capable, with a score of ${score.toFixed(1)}`;
    const verdict = index > at && at >= 0 ? "fallback" : "passed over";
    return item(rung, verdict, index === 0 && chain.length > 1 ? `${why}, the lowest` : why);
  });
  const others = rejected.map(({ rung, reason }) =>
    item(rung, "rejected", rung === chosen ? `when it was planned: ${reason}` : reason),
  );
  return el("ol", { class: "verdicts", "aria-label": "Rungs considered" }, capable, others);
}
