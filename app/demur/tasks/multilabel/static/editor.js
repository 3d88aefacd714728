// The answer is any number of findings, which the reviewer ticks.

import { NUMBER_KEYS } from "../../review/choices.js";
import { ClassList, probabilityRows } from "../../review/class_list.js";
import { Editor, registerEditor } from "../../review/editor.js";
import { byId } from "../../review/text.js";
import { boxLayer } from "./boxes.js";

const ABSENT_SHOWN = 3;

class FindingList extends ClassList {
  chosenLabels() {
    return this.choices.chosen?.labels ?? [];
  }

  // With the last tick taken away nothing is chosen, since "no findings" must be said on purpose.
  pick(label) {
    const ticked = new Set(this.chosenLabels());
    if (!ticked.delete(label)) ticked.add(label);
    this.choices.choose(ticked.size ? { outcome: "label", labels: [...ticked].sort() } : null);
  }

  // Typing only narrows the list.
  afterTyping() {
    this.markChosen();
  }

  tickTyped() {
    if (!this.shown.length) return;
    this.chooseAt(0);
    this.find.value = "";
    this.find.dispatchEvent(new Event("input"));
  }
}

class Multilabel extends Editor {
  #find = byId("find-finding");
  #none = byId("no-findings");
  #list = new FindingList({ choices: this.choices, list: byId("findings"), find: this.#find });
  keys = {
    ...Object.fromEntries(NUMBER_KEYS.map((key) => [key, () => this.#list.chooseByKey(key)])),
    x: () => this.#none.click(),
    "/": () => this.#find.focus(),
  };
  fieldKeys = { Enter: (save) => (this.#find.value.trim() ? this.#list.tickTyped() : save()) };

  constructor(parts) {
    super(parts);
    this.#none.addEventListener("click", () => this.choices.choose({ outcome: "label", labels: [] }));
    this.choices.addEventListener("allow", () => (this.#none.disabled = !this.choices.allows("label")));
    this.choices.addEventListener("choose", () => (this.#none.ariaPressed = this.choices.chosen?.labels?.length === 0));
  }

  open(claim, draft) {
    this.ticked = draft?.ticked ?? [];
    this.#find.hidden = Boolean(claim.readOnly) || claim.classes.length <= NUMBER_KEYS.length;
    this.#list.offer(claim.classes);
  }

  ready() {
    if (this.ticked.length) this.choices.choose({ outcome: "label", labels: this.ticked });
  }

  close() {
    this.#list.offer([]);
    this.viewer.setLayers(null);
  }

  draft() {
    const ticked = this.#list.chosenLabels();
    return ticked.length ? { ticked } : {};
  }

  draftOf({ labels }) {
    return { ticked: labels };
  }

  showOpinion(opinion) {
    const { labels, probabilities, boxes } = opinion;
    if (boxes) this.viewer.setLayers(boxLayer(opinion));
    const found = (label) => labels?.includes(label) ?? false;
    const all = Object.entries(probabilities).sort(([a, p], [b, q]) => found(b) - found(a) || q - p);
    const shown = labels ? all.slice(0, labels.length + ABSENT_SHOWN) : [];
    return probabilityRows(shown.map(([label, value]) => [`${found(label) ? "Yes" : "No"}: ${label}`, value]));
  }
}

registerEditor("multilabel", Multilabel);
