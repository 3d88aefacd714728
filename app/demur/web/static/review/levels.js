// Window and level, for an image of more than 8 bits. The level is the value shown as middle grey,
// and the window is the span of values from black to white.

import { byId, readNumber } from "./text.js";

const SLIDER_STEPS = 1000;

const rounded = (value) => Number(value.toPrecision(6));

export class Levels {
  #ranges = null;

  // `onChange` is given [low, high], or null for the greys that the model saw.
  constructor(onChange) {
    for (const input of byId("levels").querySelectorAll("input")) {
      input.addEventListener("input", () => {
        const partner = input.parentElement.querySelector(input.type === "range" ? ".field" : "[type=range]");
        const value = input.type === "range" ? input.valueAsNumber : readNumber(input);
        if (value !== null) partner.value = rounded(value);
        const [level, width] = [readNumber(byId("level")), readNumber(byId("window"))];
        if (level !== null && width > 0) onChange([level - width / 2, level + width / 2]);
      });
    }
    byId("levels-whole").addEventListener("click", () => {
      this.#set(this.#ranges.values);
      onChange(this.#ranges.values);
    });
    byId("levels-usual").addEventListener("click", () => {
      this.#set(this.#ranges.usual);
      onChange(null);
    });
  }

  // Takes the image's `values`, the model's `usual` window, and the `window` on the screen.
  show(ranges) {
    this.#ranges = ranges;
    byId("levels").hidden = !ranges;
    if (!ranges) return;
    const [low, high] = ranges.values;
    const step = (high - low) / SLIDER_STEPS;
    // Whole numbers, where the image has enough of them.
    const slide = { step: step >= 1 ? 1 : "any" };
    Object.assign(byId("level-slider"), slide, { min: low, max: high });
    Object.assign(byId("window-slider"), slide, { min: Math.min(1, step), max: 2 * (high - low) });
    this.#set(ranges.window);
  }

  #set([low, high]) {
    byId("level").value = byId("level-slider").value = rounded((low + high) / 2);
    byId("window").value = byId("window-slider").value = rounded(high - low);
    byId("level").ariaInvalid = byId("window").ariaInvalid = false;
  }
}
