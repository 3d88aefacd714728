// Painting on a Drawing, by pointer or by key. It is the viewer's `tool`.

import { element } from "../../review/text.js";

// In the mask's pixels. They are odd, so that a pixel is at the centre.
const DIAMETERS = [1, 3, 5, 7, 11, 15, 21, 31, 45, 65, 95, 135, 195, 285, 415];
// The first brush is about this share of the mask's longer side.
const USUAL_SHARE = 1 / 40;

export class Brush {
  #drawing = null;
  #layers;
  // The number of the class, or null while the pointer moves the image.
  #value = null;
  #at = null;
  #resized = false;
  #ring = Object.assign(element("div"), { className: "brush-ring" });

  constructor(stage, slider, output) {
    Object.assign(this, { stage, slider, output });
    slider.max = DIAMETERS.length - 1;
    slider.addEventListener("input", () => this.resize(0));
    stage.addEventListener("pointerleave", () => this.#ring.remove());
  }

  get active() {
    return this.#drawing !== null && this.#value !== null;
  }

  get #diameter() {
    return DIAMETERS[this.slider.valueAsNumber];
  }

  // `layers` is the element in which the drawing is shown, fitted like the image.
  use(drawing, layers) {
    [this.#drawing, this.#layers, this.#at] = [drawing, layers, null];
    if (drawing && !this.#resized) {
      const usual = USUAL_SHARE * Math.max(drawing.grey.width, drawing.grey.height);
      this.slider.value = Math.max(0, DIAMETERS.findLastIndex((diameter) => diameter <= usual));
    }
    this.show();
  }

  pick(value) {
    this.#drawing?.finish();
    this.#value = value;
    this.show();
  }

  resize(steps) {
    this.slider.value = this.slider.valueAsNumber + steps;
    this.#resized = true;
    this.show();
  }

  // The pointer has moved, and paints if it is `down`.
  moveTo({ clientX, clientY }, down) {
    if (!this.active) return;
    const { left, top, scale } = this.#onScreen();
    const from = this.#at;
    this.#at = [Math.floor((clientX - left) / scale), Math.floor((clientY - top) / scale)];
    if (down) this.#drawing.paint(from ?? this.#at, this.#at, this.#diameter, this.#value);
    this.show();
  }

  finish() {
    this.#drawing?.finish();
  }

  cancel() {
    this.#drawing?.cancel();
  }

  nudge(way) {
    if (!this.active) return;
    const ends = [this.#drawing.grey.width - 1, this.#drawing.grey.height - 1];
    const step = Math.ceil(this.#diameter / 2);
    this.#at = (this.#at ?? this.#middle()).map((place, axis) => Math.max(0, Math.min(ends[axis], place + step * way[axis])));
    this.show();
  }

  dab() {
    if (!this.active) return;
    this.#at ??= this.#middle();
    this.#drawing.paint(this.#at, this.#at, this.#diameter, this.#value);
    this.finish();
    this.show();
  }

  // Draw the ring where the brush is. The viewer calls this too, when it has moved the image.
  show() {
    this.output.textContent = this.slider.ariaValueText = `${this.#diameter} px`;
    this.stage.classList.toggle("painting", this.active);
    if (!this.active || !this.#at) return this.#ring.remove();
    const { left, top, scale } = this.#onScreen();
    const stage = this.stage.getBoundingClientRect();
    Object.assign(this.#ring.style, {
      left: `${left - stage.left + (this.#at[0] + 0.5) * scale}px`,
      top: `${top - stage.top + (this.#at[1] + 0.5) * scale}px`,
      width: `${Math.max(4, this.#diameter * scale)}px`,
    });
    if (!this.#ring.isConnected) this.stage.append(this.#ring);
  }

  // The mask's corner on the screen, and the size there of one of its pixels.
  #onScreen() {
    const { width, height } = this.#drawing.grey;
    const box = this.#layers.getBoundingClientRect();
    const scale = Math.min(box.width / width, box.height / height);
    return { left: box.left + (box.width - scale * width) / 2, top: box.top + (box.height - scale * height) / 2, scale };
  }

  // The pixel in the middle of what is shown.
  #middle() {
    const [{ left, top, scale }, stage] = [this.#onScreen(), this.stage.getBoundingClientRect()];
    return [(stage.left + stage.width / 2 - left) / scale, (stage.top + stage.height / 2 - top) / scale].map(Math.floor);
  }
}
