// The map of where to look, which is fetched when it is first switched on for a case.

import { Refusal } from "./queue.js";
import { byId } from "./text.js";

// A large network needs dozens of passes, and other requests take their turns between them.
const PATIENCE_MS = 10 * 60_000;
const WAITING = "Making the map… You need not wait for it.";
const LEGEND = "Yellow marks where to look, dark blue the rest. The colours compare places within one image, so even a flawless one has some yellow.";

export class Heatmap {
  #viewer;
  #image = null;
  #fetching = null;

  constructor(viewer) {
    this.#viewer = viewer;
  }

  get on() {
    return byId("heatmap").ariaPressed === "true";
  }

  // No map of this case may reach the next.
  forget() {
    this.#fetching?.abort();
    this.#image = this.#fetching = null;
    this.hide();
  }

  hide(note = "") {
    this.#draw(false, note);
  }

  async show(queue) {
    this.#draw(true, this.#image ? LEGEND : WAITING);
    if (this.#image || this.#fetching) return;
    const fetching = (this.#fetching = new AbortController());
    const signal = AbortSignal.any([fetching.signal, AbortSignal.timeout(PATIENCE_MS)]);
    const url = `${queue.root}/review/cases/${queue.current.case.id}/heatmap?${new URLSearchParams({ reviewer: queue.reviewer })}`;
    const outcome = await queue.file(url, { method: "POST", signal }).catch((error) => error);
    if (this.#fetching !== fetching) return;
    this.#fetching = null;
    if (outcome instanceof Refusal) return this.hide(`There is no map. ${outcome.message}`);
    const image = (this.#image = Object.assign(new Image(), { src: URL.createObjectURL(outcome), alt: "The map of where to look", className: "heatmap" }));
    image.addEventListener("load", () => URL.revokeObjectURL(image.src));
    if (this.on) this.#draw(true, LEGEND);
  }

  #draw(on, note) {
    byId("heatmap").ariaPressed = on;
    byId("heatmap-note").textContent = note;
    this.#viewer.setHeatmap(on ? this.#image : null);
  }
}
