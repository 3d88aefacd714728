// Results that are masks: drawing one, and downloading many.

import { Overlay, readGrey } from "../overlay.js";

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

export const hasMask = ({ card }) => card?.includes("<mask-result");

// Resolves to a ZIP file of the cards' masks, or to null if the service refuses.
export async function packMasks(cards, root) {
  const files = {};
  for (const { download, href } of cards.map((card) => card.querySelector("mask-result a[download]"))) {
    const name = download.replaceAll(/[/\\]/g, "_");
    let free = name;
    for (let copy = 2; free in files; copy += 1) free = name.replace(/\.png$/, ` (${copy}).png`);
    files[free] = href.split(",")[1];
  }
  const response = await fetch(`${root}/masks.zip`, { method: "POST", body: JSON.stringify(files) });
  return response.ok ? response.blob() : null;
}
