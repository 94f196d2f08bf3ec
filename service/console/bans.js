// The bans panel: the ontology's bans, and the advisories. Each links to who is exposed.

import { get, plainRows, request, sparql } from "./api.js";
import { el } from "./dom.js";
import { Listing, time } from "./listing.js";
import { badge } from "./widgets.js";

const DECLARED = `SELECT ?requirement ?comment FROM :declared {
  ?ban a :PackageBan ; :requirement ?requirement . OPTIONAL { ?ban rdfs:comment ?comment }
} ORDER BY ?requirement`;
const MOST_LINKS = 12;

const exposureLink = (ban) =>
  el("a", { class: "mono", href: `#exposure/${encodeURIComponent(ban)}` }, ban);

export function bansPanel() {
  let all = [];
  const declared = new Listing({
    title: "Bans in the ontology",
    noun: "ban",
    nothing: "The ontology bans nothing.",
    columns: { Bans: (ban) => exposureLink(ban.requirement), Comment: (ban) => ban.comment },
  });
  const search = el("input", {
    type: "search",
    placeholder: "Id or package",
    "aria-label": "Filter advisories",
    oninput: () => advisories.show(matching()),
  });
  const advisories = new Listing({
    title: "Advisories",
    noun: "record",
    nothing: "There are none. To add some, run: warmgraph advisory apply FILE",
    controls: search,
    columns: {
      Id: ({ id }) => el("strong", {}, id),
      Bans: bansOf,
      Summary: (each) => each.summary,
      Modified: (each) => time(each.modified),
      "": deleteButton,
    },
  });

  function matching() {
    const wanted = search.value.trim().toLowerCase();
    return all.filter(({ id, bans }) => [id, ...bans].join(" ").toLowerCase().includes(wanted));
  }

  function deleteButton({ id }) {
    const effect = "Its bans are lifted, and the snapshots that it revoked can be used again.";
    return advisories.action("Delete", `Delete advisory ${id}?`, effect, async () => {
      await request("DELETE", `advisories/${encodeURIComponent(id)}`);
      await show();
    });
  }

  async function fetchAdvisories() {
    all = (await get("advisories")).reverse();
    return matching();
  }

  // Not refreshed while in sight, since a whole database of advisories is megabytes.
  const show = () =>
    Promise.all([
      declared.load(async () => plainRows(await sparql(DECLARED))),
      advisories.load(fetchAdvisories),
    ]);
  return { element: el("div", { class: "stack" }, declared.element, advisories.element), show };
}

function bansOf({ bans, withdrawn }) {
  if (withdrawn) return badge("withdrawn");
  const more = bans.length > MOST_LINKS && `and ${bans.length - MOST_LINKS} more`;
  return el("span", { class: "links" }, bans.slice(0, MOST_LINKS).map(exposureLink), more);
}
