// Drawing a result's mask on the upload page.

import { Overlay, readGrey } from "./overlay.js";

// Draws a card's mask over its picture, whenever the card is put in the page.
class MaskResult extends HTMLElement {
  async connectedCallback() {
    const { classes, mask, doubt, whiteEntropy } = this.dataset;
    const overlay = new Overlay(JSON.parse(classes));
    // A card that was kept as HTML may hold the blank remains of an earlier drawing.
    this.querySelector(".layers").replaceChildren(overlay.layers);
    this.querySelector(".switches").replaceChildren(overlay.switches);
    for (const key of this.querySelectorAll("[data-class-number]")) key.replaceChildren(overlay.swatch(key.dataset.classNumber));
    overlay.showMask(await readGrey(mask));
    overlay.showDoubt(await readGrey(doubt), Number(whiteEntropy));
  }
}

customElements.define("mask-result", MaskResult);
