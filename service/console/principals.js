// The principals panel: what each may do, and their tokens.

import { get, request, rowsOf } from "./api.js";
import { el } from "./dom.js";
import { NONE } from "./format.js";
import { code, Listing, time } from "./listing.js";
import { badge, chips } from "./widgets.js";

const TONES = { active: "good", suspended: "warn" };
const UNSAVED = "A revocation holds, but is not on disk yet. A restart now would undo it.";

const listed = (names) => (names?.length ? chips(names) : NONE);

export function principalsPanel() {
  let isSaved = true;
  const principals = new Listing({
    title: "Principals",
    noun: "principal",
    nothing: "The ontology declares none, so only the admin can call.",
    columns: {
      Name: ({ name }) => el("strong", {}, name),
      May: (each) => listed(each.may),
      Policies: (each) => listed(each.allowedPolicy),
      "Default policy": (each) => each.defaultPolicy,
      Callbacks: (each) => listed(each.allowedCallback),
      Quotas: (each) => listed(quotas(each)),
    },
  });
  const tokens = new Listing({
    title: "Tokens",
    noun: "token",
    nothing: "No principal has a token.",
    columns: {
      Principal: (token) => token.principal,
      Id: (token) => code(token.id),
      State: (token) => badge(token.state, TONES[token.state]),
      Made: (token) => time(token.made),
      Expires: (token) => time(token.expires) || "never",
      "": revokeButton,
    },
  });

  function revokeButton({ principal, id }) {
    const loss = "It stops working for good, and its requests under way are ended.";
    return tokens.action("Revoke", `Revoke token ${id} of ${principal}?`, loss, async () => {
      const { text } = await request("DELETE", `tokens/${encodeURIComponent(principal)}/${id}`);
      isSaved = JSON.parse(text).saved;
      await refresh();
    });
  }

  async function fetchTokens() {
    return Object.assign(await get("tokens"), { warnings: isSaved ? [] : [UNSAVED] });
  }

  const refresh = () => Promise.all([principals.load(fetchPrincipals), tokens.load(fetchTokens)]);
  const element = el("div", { class: "stack" }, principals.element, tokens.element);
  return { element, show: refresh, refresh };
}

/** Returns each principal as its `name`, and a list of values for each of its properties. */
async function fetchPrincipals() {
  const byName = new Map();
  for (const { principal, property, value } of await rowsOf("principals")) {
    if (!byName.has(principal)) byName.set(principal, { name: principal });
    (byName.get(principal)[property.split(":").at(-1)] ??= []).push(value);
  }
  return [...byName.values()];
}

function quotas(principal) {
  const given = Object.entries(principal).filter(([property]) => /^max[A-Z]/.test(property));
  return given.map(([property, [value]]) => `${property} ${value}`);
}
