// Drawing the review page: a case with its verdict so far, or why there is no case.

import { Choices, OUTCOMES } from "./choices.js";
import { EDITORS } from "./editor.js";
import { Heatmap } from "./heatmap.js";
import { about, answerName, byId, element, historyItem, sameAnswer, withoutImage } from "./text.js";
import { Viewer } from "./viewer.js";

let shown = null;

export const viewer = new Viewer(byId("stage"));
export const heatmap = new Heatmap(viewer);
export const choices = new Choices(document.querySelectorAll("[data-outcome]"));
choices.addEventListener("choose", () => {
  byId("save").disabled = !choices.chosen;
  byId("save-text").textContent = saveText(choices.chosen, shown?.case.verdict);
});

const editors = new Map([...EDITORS].map(([task, editorClass]) => [task, new editorClass({ choices, viewer })]));
export const editorOf = (task) => editors.get(task);
// That of the case on the screen.
export const editor = () => editorOf(shown?.case.task);

function saveText(answer, verdict) {
  const own = answer?.outcome === "label" && editor().saveText();
  if (own) return own;
  if (!verdict) return answer ? `Save as ${answerName(answer)}` : "Save";
  if (!answer) return "Save a correction";
  return sameAnswer(answer, verdict) ? `Keep ${answerName(verdict)}` : `Correct ${answerName(verdict)} to ${answerName(answer)}`;
}

// What has been chosen and typed, and not saved yet.
export const readDraft = () => ({ chosen: choices.chosen, note: byId("note").value, ...editor()?.draft() });

export function readAnswer() {
  const { chosen } = choices;
  return { ...(chosen.outcome === "label" ? editor().verdict(chosen) : chosen), note: byId("note").value || null };
}

// Nothing of the case that was shown stays chosen.
export function clear() {
  editor()?.close();
  heatmap.forget();
  shown = null;
  choices.allow([]);
}

export function showCount(left) {
  byId("left").textContent = `${left.toLocaleString()} left`;
  byId("left").hidden = false;
}

export function showEmpty({ left, skipped }) {
  clear();
  byId("work").hidden = true;
  (byId("unknown-filter") ?? byId("empty")).hidden = false;
  const anySkipped = skipped.length > 0 && left > 0;
  const why = anySkipped ? "You skipped the rest, or others have them." : "The rest are with other reviewers.";
  byId("why-empty").textContent = `${left ? why : ""} New cases appear here as they come.`;
  byId("unskip").hidden = !anySkipped;
}

// Resolves once the image has loaded or failed. Until then, no answer can be chosen.
export async function showCase(claim, draft, page) {
  clear();
  shown = claim;
  const { queue } = page;
  const { id, task, verdict, has_image: hasImage } = claim.case;
  for (const part of document.querySelectorAll("[data-task]")) part.classList.toggle("other-task", part.dataset.task !== task);
  // A case has matched the filters after all.
  byId("unknown-filter")?.remove();
  byId("empty").hidden = true;
  byId("work").hidden = false;
  byId("work").dataset.case = id;
  byId("about").title = byId("about").textContent = about(claim.case);
  byId("image-tools").hidden = !hasImage;
  byId("original").href = queue.url(`${id}/image`);
  byId("opinion").hidden = true;
  byId("reveal").hidden = false;
  byId("blind").hidden = !claim.blind || Boolean(verdict);
  byId("skip-text").textContent = claim.readOnly ? "Go on" : "Skip";
  byId("note").hidden = Boolean(claim.readOnly);
  byId("note").value = draft?.note ?? (verdict?.reviewer === queue.reviewer ? verdict.note : null) ?? "";
  showVerdict(claim, queue);
  const opened = editor().open(claim, draft, page);
  const typing = !claim.readOnly && matchMedia("(pointer: fine)").matches && editor().firstField();
  if (!byId("filter-panel").open) (typing || byId("stage")).focus({ preventScroll: true });

  viewer.setCaptions(claim.case.study_size > 1 ? Array(claim.case.study_size).fill("") : []);
  if (!hasImage) viewer.showText(withoutImage(claim.case));
  const [seen] = await Promise.all([!hasImage || viewer.show(queue.url(`${id}/preview`), claim.image), opened]);
  if (queue.current !== claim || claim.readOnly) return;
  choices.allow(seen ? OUTCOMES : ["unusable"]);
  if (seen) editor().ready();
  if (draft?.chosen) choices.choose(draft.chosen);
}

export function showOpinion(opinion) {
  byId("opinion").querySelector("table").replaceChildren(...editor().showOpinion(opinion));
  if (opinion.captions?.length > 1) viewer.setCaptions(opinion.captions);
  byId("why").textContent = opinion.why;
  byId("opinion").hidden = false;
  byId("reveal").hidden = byId("blind").hidden = true;
}

function showVerdict({ case: { id, verdict, history }, locked, readOnly }, { reviewer, root }) {
  const by = verdict?.reviewer === reviewer ? "you" : verdict?.reviewer;
  const answered = verdict ? [`Already answered by ${by}: `, element("strong", answerName(verdict)), ". "] : [];
  byId("standing").replaceChildren(...answered, locked ?? "");
  byId("standing").hidden = !verdict && !locked;
  byId("history").replaceChildren(...history.map((entry) => historyItem(entry, `${root}/review/cases/${id}/mask`)).reverse());
  byId("history").hidden = !history.length;
  byId("history").scrollTop = 0;
  byId("correct").hidden = !readOnly || Boolean(locked);
}
