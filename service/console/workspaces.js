// The workspaces panel: those that are open, the largest first.

import { get, request } from "./api.js";
import { bytes, place } from "./format.js";
import { code, Listing, snapshotLink, time } from "./listing.js";
import { badge } from "./widgets.js";

export function workspacesPanel() {
  const workspaces = new Listing({
    title: "Open workspaces",
    noun: "workspace",
    nothing: "No workspace is open.",
    columns: {
      Workspace: (each) => code(each.id),
      Owner: (each) => each.owner,
      State: (each) => (each.busy ? badge("busy", "warm") : badge(each.state === "paused" ? "paused" : "idle")),
      Snapshot: (each) => snapshotLink(each.snapshot, each.snapshotName),
      Rung: place,
      Memory: (each) => bytes(each.memory_bytes),
      Expires: (each) => time(each.expires_at),
      "": endButton,
    },
  });

  function endButton({ id, owner }) {
    const loss = "Its variables and files are lost, and a call under way is ended.";
    return workspaces.action("End", `End this workspace of ${owner}?`, loss, async () => {
      await request("DELETE", `workspaces/${id}`);
      await refresh();
    });
  }

  async function fetchWorkspaces() {
    const [open, snapshots] = await Promise.all([get("workspaces"), get("snapshots")]);
    const names = new Map(snapshots.map(({ id, name }) => [id, name]));
    const named = open.map((each) => ({ ...each, snapshotName: names.get(each.snapshot) }));
    return named.sort((a, b) => b.memory_bytes - a.memory_bytes);
  }

  const refresh = () => workspaces.load(fetchWorkspaces);
  return { element: workspaces.element, show: refresh, refresh };
}
