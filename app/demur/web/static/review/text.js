// Everything from a user reaches the page through `append`, which never reads it as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...content) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...content);
  return made;
}

const DECIMAL = /^[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?$/i;
// "1,234" is a thousand times more to some readers than to others.
const AMBIGUOUS = /^[+-]?[1-9]\d{0,2},\d{3}$/;

// With a decimal point or a decimal comma. Null for anything else, and the field is then marked.
export function readNumber(field) {
  const text = field.value.trim().replace("−", "-");
  const value = DECIMAL.test(text) && !AMBIGUOUS.test(text) ? Number(text.replace(",", ".")) : NaN;
  // A sign or a point alone is a number that is still being typed.
  field.ariaInvalid = !Number.isFinite(value) && !/^[-+]?[.,]?$/.test(text);
  return Number.isFinite(value) ? value : null;
}

// The fields that hold a truth which can be put in words. One that is drawn is in none of them.
const TRUTH_FIELDS = document.documentElement.dataset.truthFields.split(" ");

export function answerName(answer) {
  const truth = TRUTH_FIELDS.map((field) => answer[field] ?? null).find((value) => value !== null);
  if (Array.isArray(truth)) return [...truth].sort().join(", ") || "no findings";
  return truth?.toString() ?? { label: "a mask", none_of_these: "none of these", unusable: "unusable" }[answer.outcome];
}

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

const tagsOf = (shown) => Object.entries(shown.tags).map((tag) => tag.join(":"));

// The group comes first, since a DICOM study's name fills the line.
export const about = (shown) =>
  [shown.group, shown.study_size > 1 && `${shown.study_size} images, one verdict`, caseName(shown), ...tagsOf(shown), shown.model.name, moment(shown.created_at)].filter(Boolean).join(" · ");

// `maskUrl` is where the case's masks are.
export function historyItem(entry, maskUrl) {
  let what = entry.action === "undo" ? "Undone" : answerName(entry);
  if (entry.mask_sha256) what = Object.assign(element("a", what), { href: `${maskUrl}?revision=${entry.revision}`, download: "" });
  const note = entry.note ? `: “${entry.note}”` : "";
  return element("li", element("strong", what), ` by ${entry.reviewer}, ${moment(entry.at)}${note}`);
}
