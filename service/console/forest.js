// The list of snapshots as linked nodes: `{snapshot, parent, children, depth, memory, runs}`.

/** Returns the nodes by id. Parents must come first. `runs` is null if it is not known. */
export function linkSnapshots(snapshots, runs) {
  const nodes = new Map();
  for (const snapshot of snapshots) {
    const parent = nodes.get(snapshot.parent);
    const node = {
      snapshot,
      parent,
      children: [],
      depth: parent ? parent.depth + 1 : 0,
      memory: snapshot.parents.reduce((sum, each) => sum + each.memory_bytes, 0),
      runs: runs && (runs.get(snapshot.id) ?? 0),
    };
    parent?.children.push(node);
    nodes.set(snapshot.id, node);
  }
  return nodes;
}

/** Returns a node's ancestors, nearest first. */
export function ancestors(node) {
  const found = [];
  for (let above = node.parent; above; above = above.parent) found.push(above);
  return found;
}

/** Returns a node's descendants, nearest first. */
export function descendants(node) {
  const found = [...node.children];
  for (const each of found) for (const child of each.children) found.push(child);
  return found;
}

/** Returns the set of nodes that match, and their ancestors. */
export function matchesWithAncestors(nodes, matches) {
  const kept = new Set();
  for (const node of nodes.values()) {
    if (!matches(node)) continue;
    for (let each = node; each && !kept.has(each); each = each.parent) kept.add(each);
  }
  return kept;
}

/** Counts runs by their snapshot's `id`. */
export function runsBySnapshot(runs) {
  const counts = new Map();
  for (const { id } of runs) counts.set(id, (counts.get(id) ?? 0) + 1);
  return counts;
}

export const stateOf = ({ live, state }) => (state !== "ready" ? state : live ? "live" : "cold");
