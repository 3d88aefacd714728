// The review page: what each button and key does.

import { Choices, NUMBER_KEYS } from "./choices.js";
import { Queue, Refusal } from "./queue.js";
import { about, answerName, caseName, element, historyItem, opinionRows } from "./text.js";
import { Viewer } from "./viewer.js";

const POLL_MS = 3000;
// With no key or pointer for this long, the lease is left to lapse.
const AWAY_MS = 10 * 60_000;
const PAN_PIXELS = 80;

const byId = (id) => document.getElementById(id);
const { root, mostSkipped } = byId("review").dataset;
const address = new URLSearchParams(location.search);
const viewer = new Viewer(byId("stage"));
const queue = new Queue({ root, reviewer: ownName(), filters: readFilters(), mostSkipped: Number(mostSkipped) });
const choices = new Choices({
  list: byId("labels"),
  find: byId("find"),
  others: document.querySelectorAll("[data-outcome]"),
  onChange(answer) {
    byId("save").disabled = !answer;
    byId("save-text").textContent = answer ? `Save as ${answerName(answer)}` : "Save";
  },
});
// What Undo takes back, the latest last.
const steps = [];
let busy = false;
let lastActive = Date.now();

// With no keys, a browser goes by a name of its own, so that two people are still two reviewers.
function ownName() {
  if (!byId("reviewer")) return null;
  localStorage.reviewer ||= `reviewer-${Math.random().toString(36).slice(2, 6)}`;
  // For the list of cases, which the server draws.
  document.cookie = `demur_reviewer=${encodeURIComponent(localStorage.reviewer)}; path=${root}/review; samesite=strict`;
  return (byId("reviewer").value = localStorage.reviewer);
}

function readFilters() {
  const filters = {};
  for (const field of byId("filters").querySelectorAll("[name]")) {
    if (address.get(field.name)) field.value = filters[field.name] = address.get(field.name);
  }
  const { order, ...narrowing } = filters;
  const words = [order === "doubtful" ? "most doubtful first" : "oldest first", ...Object.values(narrowing)];
  byId("filter-summary").textContent = words.join(", ");
  byId("unfilter").hidden = words.length === 1;
  return filters;
}

function report(error) {
  const banner = byId("error");
  banner.replaceChildren(error.message);
  banner.hidden = false;
  if (error.code === "key_required") {
    const again = Object.assign(element("a", "Sign in again"), { href: `${root}/sign-in?next=/review`, target: "_blank" });
    banner.replaceChildren("You have been signed out. ", again, ", then come back to this tab.");
  }
}

// One action at a time, so that a key pressed twice cannot answer an image that was never seen.
async function runAction(action, { quietly = false } = {}) {
  if (busy) return;
  byId("review").ariaBusy = busy = true;
  if (!quietly) byId("error").hidden = true;
  try {
    await action();
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    report(error);
  } finally {
    byId("undo").disabled = !steps.length;
    byId("review").ariaBusy = busy = false;
  }
}

function showCount() {
  byId("left").textContent = `${queue.left.toLocaleString()} left`;
  byId("left").hidden = false;
}

async function show() {
  const claim = queue.current;
  byId("work").hidden = !claim;
  byId("empty").hidden = Boolean(claim);
  showCount();
  choices.offer(claim?.classes ?? []);
  if (!claim) return explainEmpty();
  byId("work").dataset.case = claim.case.id;
  byId("about").title = byId("about").textContent = about(claim.case);
  byId("original").href = queue.url(`${claim.case.id}/image`);
  byId("history").replaceChildren(...claim.case.history.map(historyItem));
  byId("history").hidden = !claim.case.verdict;
  byId("note").value = "";
  byId("opinion").hidden = true;
  byId("reveal").hidden = false;
  const typing = claim.classes.length > NUMBER_KEYS.length && matchMedia("(pointer: fine)").matches;
  if (!byId("filter-panel").open) byId(typing ? "find" : "stage").focus({ preventScroll: true });
  queue.preload()?.then(showCount);
  await viewer.show(claim);
  // Whatever was pressed while the image loaded was not an answer to it.
  choices.offer(claim.classes);
}

function explainEmpty() {
  const skipped = queue.skipped.length > 0 && queue.left > 0;
  const why = skipped ? "You skipped the rest, or others have them." : "The rest are with other reviewers.";
  byId("why-empty").textContent = `${queue.left ? why : ""} New cases appear here as they come.`;
  byId("unskip").hidden = !skipped;
}

async function advance() {
  try {
    await queue.advance();
  } finally {
    await show();
  }
}

async function save() {
  if (!queue.current || !choices.chosen) return;
  const shown = queue.current.case;
  const answer = { ...choices.chosen, note: byId("note").value || null };
  try {
    await queue.preload();
    const { revision } = await queue.post(`${shown.id}/verdict`, { ...answer, revision: shown.revision });
    steps.push({ id: shown.id, revision, answer });
    byId("done").textContent = `${caseName(shown)}: saved as ${answerName(answer)}.`;
    if (shown.state === "open") queue.left = Math.max(0, queue.left - 1);
  } catch (error) {
    // After any other failure the answer stays on the screen, to be sent again.
    if (!error.lostCase) throw error;
    report(new Refusal({ detail: `Your answer for ${caseName(shown)} was not saved. ${error.message}` }));
  }
  await advance();
}

async function skip() {
  if (!queue.current) return;
  steps.push({ id: queue.current.case.id });
  byId("done").textContent = `${caseName(queue.current.case)}: skipped.`;
  await queue.skip();
  await advance();
}

async function undo() {
  if (!steps.length) return;
  const { id, revision, answer } = steps.at(-1);
  try {
    if (answer) await queue.post(`${id}/undo`, { revision });
  } catch (error) {
    if (error.lostCase) steps.pop();
    throw error;
  }
  steps.pop();
  queue.skipped = queue.skipped.filter((other) => other !== id);
  await queue.open(id);
  await show();
  byId("note").value = answer?.note ?? "";
  byId("done").textContent = `${caseName(queue.current.case)}: ${answer ? `took back ${answerName(answer)}` : "back again"}.`;
}

async function reveal() {
  if (!queue.current) return;
  const opinion = await queue.post(`${queue.current.case.id}/opinion`);
  byId("opinion").querySelector("table").replaceChildren(...opinionRows(opinion));
  byId("opinion").hidden = false;
  byId("reveal").hidden = true;
  byId("opinion").scrollIntoView({ block: "nearest" });
}

function unskip() {
  queue.skipped = [];
  return advance();
}

async function start() {
  const [id, seen] = [address.get("case"), address.has("opinion")];
  for (const name of ["case", "opinion"]) address.delete(name);
  history.replaceState(null, "", address.size ? `?${address}` : location.pathname);
  if (id) await queue.open(id).catch(report);
  if (!queue.current) return advance();
  await show();
  // The upload page has already shown it.
  if (seen) await reveal();
}

for (const [id, action] of Object.entries({ save, skip, undo, reveal, unskip })) {
  byId(id).addEventListener("click", () => runAction(action));
}
byId("zoom-in").addEventListener("click", () => viewer.zoomBy(1.5));
byId("zoom-out").addEventListener("click", () => viewer.zoomBy(1 / 1.5));
byId("zoom-fit").addEventListener("click", () => viewer.fit());

byId("filters").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (byId("reviewer")?.value.trim()) localStorage.reviewer = byId("reviewer").value.trim();
  await queue.releaseAll();
  location.search = new URLSearchParams([...new FormData(byId("filters"))].filter(([, value]) => value));
});

const IN_FIELD = { Enter: () => runAction(save), Escape: () => byId("stage").focus() };
const IN_FIND = { ...IN_FIELD, ArrowDown: () => choices.move(1), ArrowUp: () => choices.move(-1) };
const ELSEWHERE = {
  ...Object.fromEntries(NUMBER_KEYS.map((key, index) => [key, () => choices.chooseAt(index)])),
  Enter: () => runAction(save),
  n: () => choices.choose({ outcome: "none_of_these" }),
  u: () => choices.choose({ outcome: "unusable" }),
  s: () => runAction(skip),
  z: () => runAction(undo),
  m: () => runAction(reveal),
  t: () => byId("note").focus(),
  "/": () => byId("find").focus(),
  "+": () => viewer.zoomBy(1.5),
  "=": () => viewer.zoomBy(1.5),
  "-": () => viewer.zoomBy(1 / 1.5),
  f: () => viewer.fit(),
  ArrowLeft: () => viewer.panBy(PAN_PIXELS, 0),
  ArrowRight: () => viewer.panBy(-PAN_PIXELS, 0),
  ArrowUp: () => viewer.panBy(0, PAN_PIXELS),
  ArrowDown: () => viewer.panBy(0, -PAN_PIXELS),
};

document.addEventListener("keydown", (event) => {
  const { target } = event;
  lastActive = Date.now();
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (target.closest("#filter-panel")) {
    if (event.key === "Escape") byId("filter-panel").open = false;
    if (byId("filter-panel").open) return;
  }
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  // Enter presses the control that has the focus, unless that is an answer already chosen.
  if (key === "Enter" && target.matches('a, summary, button:not([aria-pressed="true"])')) return;
  const action = ({ find: IN_FIND, note: IN_FIELD }[target.id] ?? ELSEWHERE)[key];
  if (!action) return;
  event.preventDefault();
  // So that the next Enter saves, whichever button was last clicked.
  if (target.matches("a, summary, button")) byId("stage").focus({ preventScroll: true });
  if (!event.repeat || !["Enter", "s", "z"].includes(key)) action();
});
document.addEventListener("pointermove", () => (lastActive = Date.now()));

addEventListener("pagehide", () => queue.releaseAll());
addEventListener("pageshow", (event) => event.persisted && location.reload());
setInterval(() => {
  if (document.hidden || busy) return;
  if (!queue.current) runAction(advance, { quietly: true });
  else if (Date.now() - lastActive < AWAY_MS) queue.keepCurrent().catch((error) => error.lostCase && report(error));
}, POLL_MS);

runAction(start);
