// Drawing the review page: a case with its verdict so far, or why there is no case.

import { Choices, NUMBER_KEYS, OUTCOMES } from "./choices.js";
import { about, answerName, byId, element, historyItem, sameAnswer, withoutImage } from "./text.js";
import { Viewer } from "./viewer.js";

let shown = null;

export const viewer = new Viewer(byId("stage"));
export const choices = new Choices({
  list: byId("labels"),
  find: byId("find"),
  others: document.querySelectorAll("[data-outcome]"),
  onChange(answer) {
    byId("save").disabled = !answer;
    byId("save-text").textContent = saveText(answer, shown?.case.verdict);
  },
});

function saveText(answer, verdict) {
  if (!verdict) return answer ? `Save as ${answerName(answer)}` : "Save";
  if (!answer) return "Save a correction";
  return sameAnswer(answer, verdict) ? `Keep ${answerName(verdict)}` : `Correct ${answerName(verdict)} to ${answerName(answer)}`;
}

// What has been chosen and typed, and not saved yet.
export const readDraft = () => ({ chosen: choices.chosen, note: byId("note").value });

export function showCount(left) {
  byId("left").textContent = `${left.toLocaleString()} left`;
  byId("left").hidden = false;
}

export function showEmpty({ left, skipped }) {
  shown = null;
  choices.offer([]);
  byId("work").hidden = true;
  (byId("unknown-filter") ?? byId("empty")).hidden = false;
  const anySkipped = skipped.length > 0 && left > 0;
  const why = anySkipped ? "You skipped the rest, or others have them." : "The rest are with other reviewers.";
  byId("why-empty").textContent = `${left ? why : ""} New cases appear here as they come.`;
  byId("unskip").hidden = !anySkipped;
}

// Resolves once the image has loaded or failed. Until then, no answer can be chosen.
export async function showCase(claim, queue, draft) {
  shown = claim;
  const { id, verdict, has_image: hasImage } = claim.case;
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
  byId("skip-text").textContent = claim.readOnly ? "Go on" : "Skip";
  byId("find").hidden = byId("note").hidden = Boolean(claim.readOnly);
  byId("note").value = draft?.note ?? (verdict?.reviewer === queue.reviewer ? verdict.note : null) ?? "";
  showVerdict(claim, queue.reviewer);
  choices.offer(claim.classes);
  const typing = !claim.readOnly && claim.classes.length > NUMBER_KEYS.length && matchMedia("(pointer: fine)").matches;
  if (!byId("filter-panel").open) byId(typing ? "find" : "stage").focus({ preventScroll: true });

  if (!hasImage) viewer.showText(withoutImage(claim.case));
  const failed = hasImage && !(await viewer.show(queue.url(`${id}/preview`), claim.image));
  if (shown !== claim || claim.readOnly) return;
  choices.allow(failed ? ["unusable"] : OUTCOMES);
  if (draft?.chosen) choices.choose(draft.chosen);
}

function showVerdict({ case: { verdict, history }, locked, readOnly }, reviewer) {
  const by = verdict?.reviewer === reviewer ? "you" : verdict?.reviewer;
  const answered = verdict ? [`Already answered by ${by}: `, element("strong", answerName(verdict)), ". "] : [];
  byId("standing").replaceChildren(...answered, locked ?? "");
  byId("standing").hidden = !verdict && !locked;
  byId("history").replaceChildren(...history.map(historyItem).reverse());
  byId("history").hidden = !verdict;
  byId("history").scrollTop = 0;
  byId("correct").hidden = !readOnly || Boolean(locked);
}
