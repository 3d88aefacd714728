// Keeping the results and choices for this tab, so that Back and a reload find them. Closing the tab ends that.

// Several services may share a host, each under its own path.
const KEY = `demur-results ${new URL("../..", import.meta.url).pathname}`;

export function forget() {
  try {
    sessionStorage.removeItem(KEY);
  } catch {
    // The browser allows no storage, so nothing was kept.
  }
}

// Returns whether every row was kept. If room is short, the oldest results lose their cards.
export function keep({ entries, ...rest }) {
  forget();
  for (let cards = entries.length; ; cards = Math.floor(cards / 2)) {
    const trimmed = entries.map((entry, index) => (index < cards ? entry : { ...entry, card: null }));
    try {
      sessionStorage.setItem(KEY, JSON.stringify({ ...rest, entries: trimmed }));
      return true;
    } catch {
      if (!cards) return !entries.length;
    }
  }
}

// One person's results are not shown to the next who signs in.
export function restore(owner) {
  try {
    const kept = JSON.parse(sessionStorage.getItem(KEY));
    return kept?.owner === owner ? kept : null;
  } catch {
    return null;
  }
}
