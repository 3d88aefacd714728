// A detector's boxes as a layer for the viewer. `card.html` draws the same on the upload page.

import { shape } from "../../review/text.js";

const LETTERS_A_SIDE = 40;

export function boxLayer({ boxes, width, height }) {
  const letter = Math.max(width, height) / LETTERS_A_SIDE;
  const shapes = boxes.toReversed().flatMap(({ label, box: [left, top, right, bottom] }) => {
    const [x, anchor] = left + right > width ? [right, "end"] : [left, "start"];
    return [
      shape("rect", { x: left, y: top, width: right - left, height: bottom - top }),
      shape("text", { x, y: Math.max(top - letter / 4, letter), "text-anchor": anchor }, label),
    ];
  });
  return shape("svg", { class: "boxes", viewBox: `0 0 ${width} ${height}`, "font-size": letter, "aria-hidden": true }, ...shapes);
}
