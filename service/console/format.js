// Figures and names, as people read them.

export const NONE = "–";

export function bytes(amount) {
  if (amount == null) return NONE;
  const mib = amount / 2 ** 20;
  return mib >= 1024 ? `${(mib / 1024).toFixed(1)} GiB` : `${mib.toFixed(mib < 10 ? 1 : 0)} MiB`;
}

export function duration(ms) {
  if (ms == null) return NONE;
  return ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 100 ? 1 : 0)} ms`;
}

export const number = (amount) => amount.toLocaleString("en");

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const shortId = (id) => id.slice(0, 8);

export const nameOf = (snapshot) => snapshot.name ?? shortId(snapshot.id);

export const place = ({ rung, node }) => (node ? `${rung} on ${node}` : rung);
