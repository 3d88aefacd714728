// Picking an answer: by number key, by typing part of a class's name, or by pointing.

import { element } from "./text.js";

export const NUMBER_KEYS = [..."1234567890"];
export const OUTCOMES = ["label", "none_of_these", "unusable"];
const MOST_SHOWN = 200;

const simplified = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

export class Choices {
  chosen = null;
  #classes = [];
  #shown = [];
  #allowed = [];

  constructor({ list, find, others, onChange }) {
    Object.assign(this, { list, find, others, onChange });
    find.addEventListener("input", () => this.#chooseTyped());
    for (const button of others) {
      button.addEventListener("click", () => this.choose({ outcome: button.dataset.outcome }));
    }
  }

  // Nothing can be chosen until `allow` is called.
  offer(classes) {
    this.#classes = classes;
    this.find.value = "";
    this.allow([]);
  }

  allow(outcomes) {
    this.#allowed = outcomes;
    for (const button of this.others) button.disabled = !outcomes.includes(button.dataset.outcome);
    this.choose(null);
    this.#chooseTyped();
  }

  choose(answer) {
    if (answer && !this.#allowed.includes(answer.outcome)) return;
    this.chosen = answer;
    for (const [index, button] of this.list.querySelectorAll("button").entries()) {
      button.ariaPressed = this.#shown[index] === answer?.label;
    }
    for (const button of this.others) button.ariaPressed = button.dataset.outcome === answer?.outcome;
    this.list.querySelector('[aria-pressed="true"]')?.scrollIntoView({ block: "nearest" });
    this.onChange(answer);
  }

  chooseAt(index) {
    if (index in this.#shown) this.choose(this.#answer(index));
  }

  chooseByKey(key) {
    this.chooseAt(this.#keys().indexOf(key));
  }

  move(by) {
    this.chooseAt(this.#shown.indexOf(this.chosen?.label) + by);
  }

  // Where the classes are digits, the key 1 must mean the class "1", and not the first class.
  #keys() {
    return this.#classes.every((label) => NUMBER_KEYS.includes(label)) ? this.#shown : NUMBER_KEYS;
  }

  #chooseTyped() {
    this.#draw();
    this.choose(this.find.value.trim() && this.#shown.length ? this.#answer(0) : null);
  }

  #answer(index) {
    return { outcome: "label", label: this.#shown[index] };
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
    this.#shown = matches.slice(0, MOST_SHOWN);
    const keys = this.#keys();
    this.list.replaceChildren(...this.#shown.map((label, index) => {
      const button = element("button", ...(index in keys ? [element("kbd", keys[index])] : []), label);
      button.disabled = !this.#allowed.includes("label");
      button.addEventListener("click", () => this.chooseAt(index));
      return button;
    }));
    const more = matches.length - this.#shown.length;
    if (more || !matches.length) {
      const remark = element("p", more ? `Type to find the other ${more}.` : "No class has that name.");
      this.list.append(Object.assign(remark, { className: "quiet" }));
    }
  }
}
