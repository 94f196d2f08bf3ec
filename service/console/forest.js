// The list of snapshots as linked nodes: `{snapshot, parent, children, depth, memory, runs}`.

/** By id. The service lists parents before their children. `runs` is null if it is not known. */
export function linked(snapshots, runs) {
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

/** Nearest first. */
export function ancestors(node) {
  const found = [];
  for (let above = node.parent; above; above = above.parent) found.push(above);
  return found;
}

/** Nearest first. */
export function descendants(node) {
  const found = [...node.children];
  for (const each of found) for (const child of each.children) found.push(child);
  return found;
}

/** Those that match, with the ancestors that lead to them. */
export function leadingTo(nodes, matches) {
  const kept = new Set();
  for (const node of nodes.values()) {
    if (!matches(node)) continue;
    for (let each = node; each && !kept.has(each); each = each.parent) kept.add(each);
  }
  return kept;
}

export const stateOf = ({ live, state }) => (state !== "ready" ? state : live ? "live" : "cold");
