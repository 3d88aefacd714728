// Everything from a user reaches the page through `append`, which never reads it as HTML.

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export const answerName = ({ outcome, label }) =>
  label ?? { none_of_these: "none of these", unusable: "unusable" }[outcome];

export const caseName = ({ reference, file, id }) => reference ?? file ?? `Case ${id.slice(-8)}`;

const moment = (iso) => new Date(iso).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const about = (shown) =>
  [caseName(shown), shown.group, shown.model.name, moment(shown.created_at)].filter(Boolean).join(" · ");

export function historyItem(entry) {
  const what = entry.action === "undo" ? "Undone" : answerName(entry);
  const note = entry.note ? `: “${entry.note}”` : "";
  return element("li", element("strong", what), ` by ${entry.reviewer}, ${moment(entry.at)}${note}`);
}

export function opinionRows({ probabilities }) {
  const known = Object.entries(probabilities).filter(([, value]) => value !== null);
  if (!known.length) return [element("tr", element("td", "The model gave no usable numbers."))];
  return known.sort(([, a], [, b]) => b - a).slice(0, 3).map(([label, value]) => {
    const bar = Object.assign(element("progress"), { value, ariaHidden: true });
    return element("tr", element("td", label), element("td", bar), element("td", `${(100 * value).toFixed(1)}%`));
  });
}
