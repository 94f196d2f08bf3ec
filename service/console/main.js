// Signing in, and the tabs. The address says which panel is shown: #playground, #snapshots/ID.
//
// A panel is a function of `/whoami`'s reply. It gives an `element`, and may give `show(argument)`,
// `refresh()`, which is called every few seconds while it is in sight, and `hasDraft()`.

import { forgetToken, get, hasToken, keepToken, session } from "./api.js";
import { bansPanel } from "./bans.js";
import { el, fill } from "./dom.js";
import { exposurePanel } from "./exposure.js";
import { ladderPanel } from "./ladder.js";
import { networkPanel } from "./network.js";
import { ontologyPanel } from "./ontology.js";
import { playgroundPanel } from "./playground.js";
import { principalsPanel } from "./principals.js";
import { runsPanel } from "./runs.js";
import { snapshotsPanel } from "./snapshots.js";
import { sparqlPanel } from "./sparql.js";
import { themeSwitch } from "./theme.js";
import { versionsPanel } from "./versions.js";
import { askToConfirm, problemBox } from "./widgets.js";
import { workspacesPanel } from "./workspaces.js";

const REFRESH_MS = 10_000;
const PANELS = [
  { id: "snapshots", title: "Snapshots", make: snapshotsPanel },
  { id: "runs", title: "Runs", make: runsPanel },
  { id: "workspaces", title: "Workspaces", make: workspacesPanel },
  { id: "exposure", title: "Exposure", make: exposurePanel },
  { id: "bans", title: "Bans", make: bansPanel },
  { id: "network", title: "Network", make: networkPanel },
  { id: "principals", title: "Principals", make: principalsPanel },
  { id: "ladder", title: "Ladder", make: ladderPanel },
  { id: "playground", title: "Playground", make: playgroundPanel },
  { id: "sparql", title: "SPARQL", make: sparqlPanel },
  { id: "ontology", title: "Ontology", make: ontologyPanel },
  { id: "versions", title: "Versions", make: versionsPanel },
];

const byId = (id) => document.getElementById(id);
const opened = new Map();
let principal = null;
let current = null;

const hasDraft = () => [...opened.values()].some((panel) => panel.hasDraft?.());

/** Shows the panel that the address names, and makes it on first use. */
function showPanel() {
  if (byId("panels").hidden) return;
  const [wanted, argument] = location.hash.slice(1).split("/");
  const { id, title, make } = PANELS.find((each) => each.id === wanted) ?? PANELS[0];
  if (!opened.has(id)) {
    opened.set(id, make(principal));
    const attributes = { id: `${id}-panel`, role: "tabpanel", "aria-labelledby": `${id}-tab` };
    byId("panels").append(el("div", attributes, opened.get(id).element));
  }
  for (const each of byId("panels").children) each.hidden = each.id !== `${id}-panel`;
  for (const tab of byId("tabs").children) {
    tab.setAttribute("aria-selected", String(tab.id === `${id}-tab`));
    tab.tabIndex = tab.id === `${id}-tab` ? 0 : -1;
  }
  document.title = `${title} · warmgraph`;
  current = opened.get(id);
  current.show?.(argument);
}

function makeTab({ id, title }, index) {
  const onclick = () => {
    history.pushState(null, "", `#${id}`);
    showPanel();
  };
  const onkeydown = (event) => {
    const to = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    const tab = byId(`${PANELS.at(to % PANELS.length).id}-tab`);
    tab.focus();
    tab.click();
  };
  const names = { id: `${id}-tab`, role: "tab", "aria-controls": `${id}-panel` };
  return el("button", { type: "button", ...names, onclick, onkeydown }, title);
}

function setSignedIn(isIn) {
  byId("sign-in").hidden = isIn;
  for (const id of ["panels", "tabs", "principal"]) byId(id).hidden = !isIn;
  byId("sign-out").hidden = !isIn || !hasToken();
}

/** Shows the sign-in form. The panels are only hidden, so that their text is kept. */
function askForToken(problem) {
  setSignedIn(false);
  fill(byId("sign-in-problem"), problem && problemBox(problem));
  byId("token").focus();
  byId("token").select();
}

function closePanels() {
  opened.clear();
  fill(byId("panels"));
}

async function signIn() {
  let who;
  try {
    who = await get("whoami");
  } catch (problem) {
    if (problem.status !== 401) askForToken(problem);
    return;
  }
  if (who.name !== principal?.name) closePanels();
  principal = who;
  fill(byId("principal"), who.name).title = `May: ${who.may.join(", ") || "nothing"}`;
  const wasAsked = !byId("sign-in").hidden;
  byId("token").value = "";
  setSignedIn(true);
  showPanel();
  if (wasAsked) byId("tabs").querySelector("[aria-selected=true]").focus();
}

async function signOut() {
  const loss = "Your edits to the ontology have not been applied, and will be discarded.";
  if (hasDraft() && !(await askToConfirm("Sign out?", loss, "Sign out"))) return;
  sessionStorage.clear();
  closePanels();
  askForToken(null);
}

async function refreshPeriodically() {
  try {
    if (!document.hidden && !byId("panels").hidden) await current.refresh?.();
  } finally {
    setTimeout(refreshPeriodically, REFRESH_MS);
  }
}

session.addEventListener("unauthorized", ({ detail }) => {
  const problem = hasToken() ? detail : null;
  forgetToken();
  askForToken(problem);
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(byId("token").value.trim());
  signIn();
});
byId("sign-out").addEventListener("click", signOut);
addEventListener("hashchange", showPanel);
addEventListener("beforeunload", (event) => hasDraft() && event.preventDefault());

themeSwitch(byId("theme"));
fill(byId("tabs"), PANELS.map(makeTab));
setTimeout(refreshPeriodically, REFRESH_MS);
signIn();
