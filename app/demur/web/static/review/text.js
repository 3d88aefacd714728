// Everything from a user reaches the page through `append`, which never reads it as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export const answerName = ({ outcome, label, value }) =>
  label ?? value?.toString() ?? { label: "a mask", none_of_these: "none of these", unusable: "unusable" }[outcome];

export const sameAnswer = (one, other) => one.outcome === other.outcome && answerName(one) === answerName(other);

export const caseName = ({ reference, file, id }) => reference ?? file ?? `Case ${id.slice(-8)}`;

// In UTC, as on the pages that the server draws.
const moment = (iso) =>
  `${new Date(iso).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short", timeZone: "UTC" })} UTC`;

export const storedState = ({ verdict }) =>
  verdict ? `stored as ${answerName(verdict)} by ${verdict.reviewer}` : "no verdict is stored";

export function withoutImage(shown) {
  const where = shown.reference ? "Find it by this reference, then give your verdict." : "It has no reference either.";
  const lines = [element("span", "No image was sent with this case."), element("strong", caseName(shown)), element("span", where)];
  return Object.assign(element("p", ...lines), { className: "no-image" });
}

export const about = (shown) =>
  [caseName(shown), shown.group, shown.model.name, moment(shown.created_at)].filter(Boolean).join(" · ");

export function historyItem(entry) {
  const what = entry.action === "undo" ? "Undone" : answerName(entry);
  const note = entry.note ? `: “${entry.note}”` : "";
  return element("li", element("strong", what), ` by ${entry.reviewer}, ${moment(entry.at)}${note}`);
}

const MOST_LISTED = 12;

export function shortList(labels) {
  const more = labels.length > MOST_LISTED ? ` and ${labels.length - MOST_LISTED} more` : "";
  const caution = Object.assign(element("span", "The true class may not be on it."), { className: "quiet" });
  return ["Short list: ", element("strong", labels.slice(0, MOST_LISTED).join(", ")), `${more}. `, caution];
}

export function opinionRows(probabilities) {
  const known = Object.entries(probabilities).filter(([, value]) => value !== null);
  if (!known.length) return [element("tr", element("td", "The model gave no usable numbers."))];
  return known.sort(([, a], [, b]) => b - a).slice(0, 3).map(([label, value]) => {
    const bar = Object.assign(element("progress"), { value, ariaHidden: true });
    return element("tr", element("td", label), element("td", bar), element("td", `${(100 * value).toFixed(1)}%`));
  });
}
