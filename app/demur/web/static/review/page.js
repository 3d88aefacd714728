// The review page: what each button does.

import { listenForKeys } from "./keys.js";
import { Queue, Refusal } from "./queue.js";
import { choices, clear, editor, editorOf, heatmap, readAnswer, readDraft, showCase, showCount, showEmpty, showOpinion, viewer } from "./screen.js";
import { answerName, byId, caseName, element, sameAnswer, storedState } from "./text.js";

const POLL_MS = 3000;
// With no key or pointer for this long, the lease is left to lapse.
const AWAY_MS = 10 * 60_000;

const { root, caller, mostSkipped } = byId("review").dataset;
const address = new URLSearchParams(location.search);
const queue = new Queue({
  root,
  reviewer: ownName(),
  filters: readFilters(),
  mostSkipped: Number(mostSkipped),
  onReply: () => outage && hideError(),
});
// What Undo takes back, the latest last. A save has its answer, and the revision that it makes.
let steps = [];
// By case id: unsaved choices, notes, values and masks. They outlast a reload, but pass to nobody else.
const kept = JSON.parse(sessionStorage.reviewDrafts ?? "{}");
const drafts = new Map(kept.owner === caller ? kept.drafts : []);
// By case id: the case as it was before a save or an undo that got no reply.
const unconfirmed = new Map();
let busy = false;
let outage = false;
let lastActive = Date.now();

// With no keys, a browser goes by a name of its own, so that two people are still two reviewers.
function ownName() {
  if (!byId("reviewer")) return caller;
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
  const orders = byId("filters").elements.order;
  const words = [(orders.selectedOptions[0] ?? orders[0]).text.toLowerCase(), ...Object.values(narrowing)];
  byId("filter-summary").textContent = words.join(", ");
  byId("unfilter").hidden = words.length === 1;
  return filters;
}

function showError(...content) {
  byId("error").replaceChildren(...content);
  byId("error").hidden = outage = false;
}

function hideError() {
  byId("error").hidden = true;
  outage = false;
}

function report(error) {
  if (!(error instanceof Refusal)) throw error;
  if (error.code === "key_required") {
    const again = Object.assign(element("a", "Sign in again"), { href: `${root}/sign-in?next=/review`, target: "_blank" });
    showError("You have been signed out. ", again, ", then come back to this tab.");
  } else showError(error.message);
  outage = error.uncertain || error.code === "key_required";
}

function tell(subject, what) {
  byId("done").textContent = `${caseName(subject)}: ${what}.`;
}

// One action at a time, so that a key pressed twice cannot answer an image that was never seen.
async function runAction(action, { keepError = false } = {}) {
  if (busy) return;
  byId("review").ariaBusy = busy = true;
  if (!keepError) hideError();
  try {
    await action();
  } catch (error) {
    report(error);
  } finally {
    byId("undo").disabled = !steps.length;
    byId("review").ariaBusy = busy = false;
  }
}

function show() {
  const claim = queue.current;
  showCount(queue.left);
  // The address names the case, so that a reload or Back shows the same one.
  if (claim) address.set("case", claim.case.id);
  const search = address.size ? `?${address}` : "";
  if (search !== location.search) history.replaceState(null, "", location.pathname + search);
  if (!claim) return showEmpty(queue);
  showCase(claim, drafts.get(claim.case.id), { queue, runAction, reveal: loadOpinion }).catch((error) => {
    if (!(error instanceof Refusal)) throw error;
    if (queue.current === claim) showError(`This case could not be loaded. ${error.message} Reload the page, or skip the case.`);
  });
  if (!claim.readOnly) drafts.delete(claim.case.id);
  queue.preload()?.then(() => showCount(queue.left));
}

// Keep what has been typed or painted for the case on the screen. The answer must be chosen again.
function keepDraft() {
  const { chosen, note, ...work } = readDraft();
  const id = queue.current?.case.id;
  if (id && (note || Object.keys(work).length)) drafts.set(id, { ...drafts.get(id), note, ...work });
}

async function advance() {
  address.delete("case");
  try {
    await queue.advance();
  } catch (error) {
    // Whether anything is waiting is not known, so neither a case nor "nothing" is shown.
    clear();
    byId("work").hidden = true;
    throw error;
  }
  show();
}

// Show the case on the screen as it is stored now.
async function refresh(correcting) {
  choices.choose(null);
  await queue.open(queue.current.case.id, correcting);
  keepDraft();
  show();
}

async function change(subject, route, body) {
  try {
    const changed = await queue.post(`${subject.id}/${route}`, body);
    unconfirmed.delete(subject.id);
    return changed;
  } catch (error) {
    if (error.uncertain) {
      unconfirmed.set(subject.id, { ...subject, revision: body.revision });
      tell(subject, `it is not known yet whether your ${route} was stored`);
    }
    throw error;
  }
}

async function confirmChanges() {
  for (const [id, before] of unconfirmed) {
    const now = await queue.look(id).catch((error) => (error.deleted ? null : Promise.reject(error)));
    // The reviewer may have sent it again meanwhile.
    if (unconfirmed.get(id) !== before) continue;
    unconfirmed.delete(id);
    tell(before, now ? storedState(now.case) : "deleted");
    if (now?.case.revision === before.revision) showError(`Your change to ${caseName(before)} was not stored. Try again.`);
  }
}

async function save() {
  if (!queue.current || !choices.chosen) return;
  const shown = queue.current.case;
  const answer = readAnswer();
  const step = { id: shown.id, revision: shown.revision + 1, answer };
  const stepsBefore = steps;
  // Noted before it is sent: if the reply is lost, Undo must still mean this case and not the one before.
  steps = [...steps.filter(({ id, revision }) => id !== step.id || revision !== step.revision), step];
  await queue.preload();
  try {
    const { revision } = await change(shown, "verdict", { ...answer, revision: shown.revision });
    if (revision !== step.revision) step.answer = null;
    tell(shown, `${revision === shown.revision ? "unchanged, still" : "saved as"} ${answerName(answer)}`);
    if (shown.state === "open") queue.left = Math.max(0, queue.left - 1);
  } catch (error) {
    if (!error.uncertain) steps = stepsBefore;
    // After any other failure the answer stays on the screen, to be sent again.
    if (!error.conflict && !error.deleted) throw error;
    showError(`Your answer for ${caseName(shown)} was not saved. ${error.message}`);
    if (error.conflict) return refresh();
  }
  await advance();
}

async function skip() {
  if (!queue.current) return;
  steps.push({ id: queue.current.case.id });
  const { verdict } = queue.current.case;
  tell(queue.current.case, verdict ? "left as it was" : "skipped");
  if (!verdict) keepDraft();
  await queue.skip();
  await advance();
}

// Go back to the case of the last step. Its verdict is taken back only if it is the one that this step saved.
// A step that is refused stays the last, so that trying again cannot take back another case's verdict.
async function undo() {
  if (!steps.length) return;
  const { id, revision, answer } = steps.at(-1);
  const interrupted = queue.current?.case.id;
  let [tookBack, refusal] = [false, null];
  try {
    const { case: stored } = await queue.look(id);
    if (answer && stored.revision === revision && stored.verdict?.reviewer === queue.reviewer && sameAnswer(stored.verdict, answer)) {
      await change(stored, "undo", { revision });
      tell(stored, `took back ${answerName(answer)}`);
      tookBack = true;
    } else if (answer && stored.verdict && stored.revision > revision && stored.history.at(-1).action !== "undo") {
      refusal = `It has been corrected by ${stored.verdict.reviewer}.`;
    }
  } catch (error) {
    if (!error.conflict) throw error;
    refusal = error.message;
  }
  if (refusal) showError(`Your verdict was not taken back. ${refusal}`);
  await queue.open(id);
  if (!refusal) steps.pop();
  unconfirmed.delete(id);
  if (interrupted) drafts.set(interrupted, { ...drafts.get(interrupted), ...readDraft() });
  if (answer && !refusal) drafts.set(id, { note: answer.note, ...editorOf(queue.current.case.task).draftOf(answer) });
  if (!tookBack) tell(queue.current.case, `back again; ${storedState(queue.current.case)}`);
  show();
}

async function correct() {
  if (queue.current?.readOnly) await refresh(queue.current.case.revision);
}

async function loadOpinion() {
  const claim = queue.current;
  const opinion = await queue.post(`${claim.case.id}/opinion`);
  if (queue.current === claim) showOpinion(opinion);
}

async function reveal() {
  if (!queue.current) return;
  await loadOpinion();
  byId("opinion").scrollIntoView({ block: "nearest" });
}

// A map means little without the answer that it explains. Other keys work while it is being made.
async function switchHeatmap() {
  if (heatmap.on) return heatmap.hide();
  if (!queue.current?.case.has_image) return;
  if (byId("opinion").hidden) await loadOpinion();
  if (queue.current) heatmap.show(queue);
}

function unskip() {
  queue.skipped = [];
  return advance();
}

async function start() {
  const id = address.get("case");
  if (!id) return advance();
  try {
    await queue.open(id);
  } catch (error) {
    // No other case may take its place, or it would be answered as if it were this one.
    byId("not-shown").hidden = error.uncertain || error.conflict;
    throw error;
  }
  // The upload page has already shown the opinion, and the verdict must record that.
  const opinionSeen = address.has("opinion");
  address.delete("opinion");
  show();
  if (opinionSeen) await (queue.current.blind ? queue.post(`${id}/opinion`) : reveal());
}

async function poll() {
  if (document.hidden || busy || !byId("not-shown").hidden) return;
  if (!queue.current) await runAction(start, { keepError: true });
  await confirmChanges();
  const claim = queue.current;
  if (!claim || busy || Date.now() - lastActive > AWAY_MS) return;
  // Any reply clears the message about an outage.
  if (outage) await queue.look(claim.case.id);
  const upToDate = await queue.keepCurrent().catch((error) => (error.conflict ? false : Promise.reject(error)));
  if (!upToDate && queue.current === claim) await runAction(refresh, { keepError: true });
}

const actions = { save, skip, undo, correct, reveal, unskip, heatmap: switchHeatmap };
const run = (id) => runAction(actions[id]);
for (const id of Object.keys(actions)) byId(id).addEventListener("click", () => run(id));
byId("zoom-in").addEventListener("click", () => viewer.zoomBy(1.5));
byId("zoom-out").addEventListener("click", () => viewer.zoomBy(1 / 1.5));
byId("zoom-fit").addEventListener("click", () => viewer.fit());
listenForKeys({ choices, viewer, editor, run });

byId("filters").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (byId("reviewer")?.value.trim()) localStorage.reviewer = byId("reviewer").value.trim();
  keepDraft();
  await queue.releaseAll();
  location.search = new URLSearchParams([...new FormData(byId("filters"))].filter(([, value]) => value));
});

for (const type of ["keydown", "pointermove"]) document.addEventListener(type, () => (lastActive = Date.now()));
// A tab that is closed takes its storage with it, so the browser asks first.
addEventListener("beforeunload", (event) => queue.current && editor()?.hasUnsavedWork() && event.preventDefault());
addEventListener("pagehide", () => {
  keepDraft();
  queue.releaseAll();
  // Cleared first, so that no older draft comes back if these are too large for it.
  delete sessionStorage.reviewDrafts;
  if (drafts.size) sessionStorage.reviewDrafts = JSON.stringify({ owner: caller, drafts: [...drafts] });
});
addEventListener("pageshow", (event) => event.persisted && location.reload());
setInterval(() => poll().catch(report), POLL_MS);

runAction(start);
