// The network panel: what each policy may reach, who has reached it, and who was refused.

import { rowsOf } from "./api.js";
import { el } from "./dom.js";
import { code, Listing, runLink, time } from "./listing.js";

const LATEST = 200;
// Traffic with one of these statuses came from no run that the runs panel could explain.
const OUTSIDE_RUNS = { setup: "setup code", background: "between calls" };

const columnsWith = (place) => ({
  Started: (row) => time(row.startedAt),
  ...place,
  Principal: (row) => row.principal,
  Policy: (row) => row.policy,
  Run: (row) => OUTSIDE_RUNS[row.status] ?? runLink(row.execution),
});

export function networkPanel() {
  const destinations = new Listing({
    title: "Destinations",
    noun: "grant",
    nothing: "No policy has :mayReach, so guests have no network.",
    columns: {
      Policy: (row) => row.policy,
      Destination: (row) => el("strong", {}, row.destination),
      Origin: (row) => code(row.origin),
      "Connects to": (row) => code(row.connectTo),
      "Secret header": (row) => code(row.header),
    },
  });
  const reached = new Listing({
    title: "Reached",
    noun: "record",
    nothing: "No run has reached a destination.",
    columns: columnsWith({ Destination: (row) => row.destination }),
  });
  const refused = new Listing({
    title: "Refused",
    noun: "record",
    nothing: "No run has been refused a host.",
    columns: columnsWith({ Host: (row) => code(row.host) }),
  });

  const refresh = () =>
    Promise.all([
      destinations.load(() => rowsOf("destinations")),
      reached.load(() => rowsOf("reached", { limit: LATEST })),
      refused.load(() => rowsOf("refused", { limit: LATEST })),
    ]);
  const listings = [destinations, reached, refused].map((each) => each.element);
  return { element: el("div", { class: "stack" }, listings), show: refresh, refresh };
}
