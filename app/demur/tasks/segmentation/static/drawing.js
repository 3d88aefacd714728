// A mask that is being edited: strokes, undo and redo. Points and boxes are in the mask's pixels.

import { IGNORED, IGNORED_IN_FILE } from "./overlay.js";

const MOST_UNDONE = 100;

export class Drawing {
  // Each is a `box`, and the `values` that it held on the other side of a change.
  #done = [];
  #undone = [];
  // While a stroke lasts: the values `before` it, and the `box` that it has touched.
  #stroke = null;
  // Whether it may differ from what it began as, though Undo reaches back no further.
  #pastUndo = false;

  // `onChange` is given the box that changed, as [left, top, right, bottom].
  constructor(grey, onChange) {
    Object.assign(this, { grey, onChange });
  }

  get canUndo() {
    return this.#done.length > 0 || Boolean(this.#stroke);
  }

  get edited() {
    return this.canUndo || this.#pastUndo;
  }

  get canRedo() {
    return this.#undone.length > 0;
  }

  // Paint from one pixel to another. All calls until `finish` are one stroke.
  paint([fromX, fromY], [toX, toY], diameter, value) {
    const { width, height, values } = this.grey;
    const reach = Math.floor(diameter / 2);
    const box = [
      Math.max(0, Math.min(fromX, toX) - reach), Math.max(0, Math.min(fromY, toY) - reach),
      Math.min(width, Math.max(fromX, toX) + reach + 1), Math.min(height, Math.max(fromY, toY) + reach + 1),
    ];
    if (box[2] <= box[0] || box[3] <= box[1]) return;
    this.#stroke ??= { before: values.slice(), box };
    this.#stroke.box = this.#stroke.box.map((edge, side) => (side < 2 ? Math.min : Math.max)(edge, box[side]));
    const [alongX, alongY] = [toX - fromX, toY - fromY];
    const squaredLength = alongX ** 2 + alongY ** 2 || 1;
    for (let y = box[1]; y < box[3]; y += 1) {
      for (let x = box[0]; x < box[2]; x += 1) {
        // How far along the line its nearest point is.
        const share = Math.max(0, Math.min(1, ((x - fromX) * alongX + (y - fromY) * alongY) / squaredLength));
        const squaredDistance = (x - fromX - share * alongX) ** 2 + (y - fromY - share * alongY) ** 2;
        if (4 * squaredDistance <= diameter ** 2) values[y * width + x] = value;
      }
    }
    this.onChange(box);
  }

  finish() {
    if (!this.#stroke) return;
    const { before, box } = this.#stroke;
    this.#pastUndo ||= this.#done.length === MOST_UNDONE;
    this.#done = [...this.#done, { box, values: this.#cut(before, box) }].slice(-MOST_UNDONE);
    this.#undone = [];
    this.#stroke = null;
    this.onChange([0, 0, 0, 0]);
  }

  // Take back the stroke under way, as if it had never begun.
  cancel() {
    if (!this.#stroke) return;
    const { before, box } = this.#stroke;
    this.#stroke = null;
    this.grey.values.set(before);
    this.onChange(box);
  }

  replace({ values }) {
    const box = [0, 0, this.grey.width, this.grey.height];
    this.finish();
    this.#stroke = { before: this.grey.values.slice(), box };
    this.grey.values.set(values);
    this.finish();
    this.onChange(box);
  }

  undo() {
    this.finish();
    this.#swap(this.#done, this.#undone);
  }

  redo() {
    this.finish();
    this.#swap(this.#undone, this.#done);
  }

  // Base64 text, as a verdict takes it.
  png() {
    const { width, height, values } = this.grey;
    const image = new ImageData(width, height);
    image.data.fill(255);
    for (let at = 0; at < values.length; at += 1) {
      image.data[4 * at] = image.data[4 * at + 1] = image.data[4 * at + 2] = values[at];
      if (values[at] === IGNORED) image.data.set(IGNORED_IN_FILE, 4 * at);
    }
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas.toDataURL("image/png").split(",")[1];
  }

  #swap(from, to) {
    if (!from.length) return;
    const { box, values } = from.pop();
    to.push({ box, values: this.#cut(this.grey.values, box) });
    for (const [row, line] of values.entries()) this.grey.values.set(line, (box[1] + row) * this.grey.width + box[0]);
    this.onChange(box);
  }

  // The rows of a box.
  #cut(values, [left, top, right, bottom]) {
    const start = (row) => (top + row) * this.grey.width;
    return Array.from({ length: bottom - top }, (_, row) => values.slice(start(row) + left, start(row) + right));
  }
}
