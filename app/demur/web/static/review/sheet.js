// Frames and numbers for the images of a study, in the grid in which `contact_sheet` lays them.

import { shape } from "./text.js";

// So that a line fits the heading that is left free above each image.
const LETTERS_A_SIDE = 18;
const LETTERS_A_SHEET = 45;

export function sheetLayer({ naturalWidth, naturalHeight }, captions) {
  const columns = Math.ceil(Math.sqrt(captions.length));
  const [width, height] = [naturalWidth / columns, naturalHeight / Math.ceil(captions.length / columns)];
  const letter = Math.min(Math.max(width, height) / LETTERS_A_SIDE, Math.max(naturalWidth, naturalHeight) / LETTERS_A_SHEET);
  const cells = captions.map((caption, index) => {
    const place = { x: (index % columns) * width, y: Math.floor(index / columns) * height, width, height };
    const text = [index + 1, caption].filter(Boolean).join(" · ");
    return shape("svg", place, shape("rect", { width, height }), shape("text", { x: letter / 2, y: 1.1 * letter }, text));
  });
  return shape("svg", { class: "sheet", viewBox: `0 0 ${naturalWidth} ${naturalHeight}`, "font-size": letter }, ...cells);
}
