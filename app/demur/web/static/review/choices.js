// The answer that is chosen, and the outcomes that may be. It fires "allow" and "choose".

export const NUMBER_KEYS = [..."1234567890"];
export const OUTCOMES = ["label", "none_of_these", "unusable"];

export class Choices extends EventTarget {
  chosen = null;
  #allowed = [];
  #buttons;

  // Each button names its outcome in `data-outcome`.
  constructor(buttons) {
    super();
    this.#buttons = buttons;
    for (const button of buttons) {
      button.addEventListener("click", () => this.choose({ outcome: button.dataset.outcome }));
    }
  }

  allow(outcomes) {
    this.#allowed = outcomes;
    for (const button of this.#buttons) button.disabled = !this.allows(button.dataset.outcome);
    this.choose(null);
    this.dispatchEvent(new Event("allow"));
  }

  allows(outcome) {
    return this.#allowed.includes(outcome);
  }

  choose(answer) {
    if (answer && !this.allows(answer.outcome)) return;
    this.chosen = answer;
    for (const button of this.#buttons) button.ariaPressed = button.dataset.outcome === answer?.outcome;
    this.dispatchEvent(new Event("choose"));
  }
}
