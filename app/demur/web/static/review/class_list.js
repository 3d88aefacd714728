// Picking a class: by number key, by typing part of its name, or by pointing.

import { NUMBER_KEYS } from "./choices.js";
import { element } from "./text.js";

const MOST_SHOWN = 200;

const simplified = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

// The rows of the opinion's table, from pairs of a name and a probability.
export function probabilityRows(pairs) {
  if (!pairs.length) return [element("tr", element("td", "The model gave no usable numbers."))];
  return pairs.map(([name, value]) => {
    const bar = Object.assign(element("progress"), { value, ariaHidden: true });
    return element("tr", element("td", name), element("td", bar), element("td", `${(100 * value).toFixed(1)}%`));
  });
}

export class ClassList {
  #classes = [];
  shown = [];

  constructor({ choices, list, find }) {
    Object.assign(this, { choices, list, find });
    find.addEventListener("input", () => this.#chooseTyped());
    choices.addEventListener("allow", () => this.#chooseTyped());
    choices.addEventListener("choose", () => this.markChosen());
  }

  // None can be chosen until the page allows it.
  offer(classes) {
    this.#classes = classes;
    this.find.value = "";
    this.choices.allow([]);
  }

  chooseAt(index) {
    if (index in this.shown) this.pick(this.shown[index]);
  }

  pick(label) {
    this.choices.choose({ outcome: "label", label });
  }

  chosenLabels() {
    return [this.choices.chosen?.label];
  }

  afterTyping() {
    if (this.find.value.trim() && this.shown.length) this.chooseAt(0);
    else this.choices.choose(null);
  }

  chooseByKey(key) {
    this.chooseAt(this.#keys().indexOf(key));
  }

  move(by) {
    this.chooseAt(this.shown.indexOf(this.choices.chosen?.label) + by);
  }

  // Where the classes are digits, the key 1 must mean the class "1", and not the first class.
  #keys() {
    return this.#classes.every((label) => NUMBER_KEYS.includes(label)) ? this.shown : NUMBER_KEYS;
  }

  markChosen() {
    for (const [index, button] of this.list.querySelectorAll("button").entries()) {
      button.ariaPressed = this.chosenLabels().includes(this.shown[index]);
    }
    this.list.querySelector('[aria-pressed="true"]')?.scrollIntoView({ block: "nearest" });
  }

  #chooseTyped() {
    this.#draw();
    this.afterTyping();
  }

  #matches() {
    const typed = simplified(this.find.value.trim());
    if (!typed) return this.#classes;
    // The whole name first, so that "cat" is not "caterpillar"; then its start, then anywhere.
    const rank = (name) => (name === typed ? 0 : name.startsWith(typed) ? 1 : name.includes(typed) ? 2 : 3);
    const ranked = this.#classes.map((label) => [rank(simplified(label)), label]);
    return ranked.filter(([place]) => place < 3).sort(([a], [b]) => a - b).map(([, label]) => label);
  }

  #draw() {
    const matches = this.#matches();
    this.shown = matches.slice(0, MOST_SHOWN);
    const keys = this.#keys();
    this.list.replaceChildren(...this.shown.map((label, index) => {
      const button = element("button", ...(index in keys ? [element("kbd", keys[index])] : []), label);
      button.disabled = !this.choices.allows("label");
      button.addEventListener("click", () => this.chooseAt(index));
      return button;
    }));
    const more = matches.length - this.shown.length;
    if (more || !matches.length) {
      const remark = element("p", more ? `Type to find the other ${more}.` : "No class has that name.");
      this.list.append(Object.assign(remark, { className: "quiet" }));
    }
  }
}
