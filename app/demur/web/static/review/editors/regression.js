// The answer is a number, which the reviewer types.

import { byId, element } from "../text.js";
import { Editor } from "./editor.js";

const DECIMAL = /^[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?$/i;

// With a decimal point or a decimal comma. Null for anything else.
function readNumber(text) {
  const plain = text.trim().replace("−", "-");
  const value = DECIMAL.test(plain) ? Number(plain.replace(",", ".")) : NaN;
  return Number.isFinite(value) ? value : null;
}

const shown = (value) => (value === null ? "n/a" : String(Number(value.toPrecision(4))));
const row = (name, text) => element("tr", element("td", name), element("td", text));

export class Regression extends Editor {
  #field = byId("value");
  keys = {
    ...Object.fromEntries([..."0123456789"].map((key) => [key, () => this.#type(key)])),
    "/": () => this.#field.focus(),
  };

  constructor(parts) {
    super(parts);
    for (const type of ["input", "focus"]) this.#field.addEventListener(type, () => this.ready());
  }

  open(claim, draft) {
    this.#field.value = draft?.typed ?? "";
    this.#field.disabled = Boolean(claim.readOnly);
    byId("value-problem").hidden = true;
  }

  ready() {
    const value = readNumber(this.#field.value);
    // A sign or a point alone is a number that is still being typed.
    const wrong = value === null && !/^[-+−]?[.,]?$/.test(this.#field.value.trim());
    byId("value-problem").hidden = !wrong;
    this.#field.ariaInvalid = wrong;
    this.choices.choose(value === null ? null : { outcome: "label", value });
  }

  firstField() {
    return this.#field;
  }

  draft() {
    return this.#field.value ? { typed: this.#field.value } : {};
  }

  showOpinion({ prediction: { value, interval }, uncertainty }) {
    return [
      row("Value", shown(value)),
      ...(interval ? [row("Interval", interval.map(shown).join(" to "))] : []),
      row("Standard deviation", shown(uncertainty.total)),
    ];
  }

  #type(digit) {
    if (this.#field.disabled) return;
    this.#field.value += digit;
    this.#field.focus();
  }
}
