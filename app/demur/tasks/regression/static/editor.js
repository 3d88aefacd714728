// The answer is a number, which the reviewer types.

import { Editor, registerEditor } from "../../review/editor.js";
import { byId, element, readNumber } from "../../review/text.js";

const shown = (value) => (value === null ? "n/a" : String(Number(value.toPrecision(4))));
const row = (name, text) => element("tr", element("td", name), element("td", text));

class Regression extends Editor {
  #field = byId("value");
  keys = {
    // Every part of a number reaches the field, wherever the focus is, or the rest would be another number.
    ...Object.fromEntries([..."0123456789.,-−e"].map((key) => [key, () => this.#type(key)])),
    "/": () => this.#field.focus(),
  };

  constructor(parts) {
    super(parts);
    for (const type of ["input", "focus"]) this.#field.addEventListener(type, () => this.ready());
    // Some phones' number pads have no minus sign.
    byId("sign").addEventListener("click", () => {
      const text = this.#field.value;
      this.#field.value = text.startsWith("-") ? text.slice(1) : `-${text}`;
      this.#field.focus();
    });
  }

  open(claim, draft) {
    this.#field.value = draft?.typed ?? "";
    // Typing replaces a value that has come back, and does not add to it.
    this.#field.setSelectionRange(0, this.#field.value.length);
    this.#field.disabled = byId("sign").disabled = Boolean(claim.readOnly);
    byId("value-problem").hidden = true;
  }

  ready() {
    const value = readNumber(this.#field);
    byId("value-problem").hidden = this.#field.ariaInvalid !== "true";
    this.choices.choose(value === null ? null : { outcome: "label", value });
  }

  firstField() {
    return this.#field;
  }

  draft() {
    return this.#field.value ? { typed: this.#field.value } : {};
  }

  draftOf({ value }) {
    return { typed: value?.toString() };
  }

  showOpinion({ prediction: { value, interval }, uncertainty }) {
    return [
      row("Value", shown(value)),
      ...(interval ? [row("Interval", interval.map(shown).join(" to "))] : []),
      row("Standard deviation", shown(uncertainty.total)),
    ];
  }

  #type(key) {
    if (this.#field.disabled) return;
    this.#field.setRangeText(key, this.#field.selectionStart, this.#field.selectionEnd, "end");
    this.#field.focus();
  }
}

registerEditor("regression", Regression);
