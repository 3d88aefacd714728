// The training images that are most like a case, if its model has kept any.

import { byId, element } from "../../review/text.js";

export async function showSimilar(queue, id) {
  const slot = element("div");
  // A late reply for an earlier case then fills a slot that is no longer on the page.
  byId("similar").replaceChildren(slot);
  const url = `${queue.root}/review/cases/${id}/similar?${new URLSearchParams({ reviewer: queue.reviewer })}`;
  try {
    const response = await fetch(url, { method: "POST" });
    if (!response.ok) throw new Error(response.statusText);
    slot.append(...new DOMParser().parseFromString(await response.text(), "text/html").body.children);
    if (slot.hasChildNodes()) slot.scrollIntoView({ block: "nearest" });
  } catch {
    slot.append(Object.assign(element("p", "Similar training images could not be looked up."), { className: "quiet" }));
  }
}
