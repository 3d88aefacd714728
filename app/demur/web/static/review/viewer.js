// Zooming and panning, by wheel, drag, pinch or key.

import { PREVIEW_SIDE } from "./queue.js";

const FULL_SIDE = 16384;
const MOST_ZOOM = 64;

export class Viewer {
  #zoom = 1;
  #x = 0;
  #y = 0;
  #image = null;
  #pointers = new Map();

  constructor(stage) {
    this.stage = stage;
    stage.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-event.deltaY / 400), this.#fromCentre(event));
    }, { passive: false });
    stage.addEventListener("dblclick", (event) =>
      this.#zoom > 1 ? this.fit() : this.zoomBy(3, this.#fromCentre(event)));
    stage.addEventListener("pointerdown", (event) => {
      stage.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.#fromCentre(event));
    });
    stage.addEventListener("lostpointercapture", (event) => this.#pointers.delete(event.pointerId));
    stage.addEventListener("pointermove", (event) => this.#drag(event));
    new ResizeObserver(() => this.#place()).observe(stage);
  }

  // Resolves to whether there is an image on the screen.
  async show({ image, loaded }) {
    this.#image = null;
    this.stage.replaceChildren("Loading the image…");
    if (!(await loaded)) {
      this.stage.replaceChildren("The image could not be loaded. Reload the page, or open the original.");
      return false;
    }
    this.#image = image;
    this.stage.replaceChildren(image);
    this.fit();
    return true;
  }

  fit() {
    this.#zoom = 1;
    this.#place();
  }

  zoomBy(factor, [aboutX, aboutY] = [0, 0]) {
    const zoom = Math.min(MOST_ZOOM, Math.max(1, this.#zoom * factor));
    this.#x = aboutX + ((this.#x - aboutX) * zoom) / this.#zoom;
    this.#y = aboutY + ((this.#y - aboutY) * zoom) / this.#zoom;
    this.#zoom = zoom;
    this.#place();
    if (zoom > 1) this.#sharpen();
  }

  panBy(x, y) {
    this.#x += x;
    this.#y += y;
    this.#place();
  }

  #fromCentre({ clientX, clientY }) {
    const { left, top, width, height } = this.stage.getBoundingClientRect();
    return [clientX - left - width / 2, clientY - top - height / 2];
  }

  #drag(event) {
    const before = this.#pointers.get(event.pointerId);
    if (!before) return;
    const now = this.#fromCentre(event);
    const other = [...this.#pointers.values()].find((point) => point !== before);
    this.#pointers.set(event.pointerId, now);
    if (!other) return this.panBy(now[0] - before[0], now[1] - before[1]);
    const apart = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
    this.zoomBy(apart(now) / apart(before), other);
  }

  #place() {
    const image = this.#image;
    if (!image) return;
    const { clientWidth: width, clientHeight: height } = this.stage;
    const scale = this.#zoom * Math.min(width / image.naturalWidth, height / image.naturalHeight);
    const within = (offset, spare) => Math.max(-Math.max(0, spare), Math.min(Math.max(0, spare), offset));
    this.#x = within(this.#x, (scale * image.naturalWidth - width) / 2);
    this.#y = within(this.#y, (scale * image.naturalHeight - height) / 2);
    image.style.transform = `translate(${this.#x}px, ${this.#y}px) scale(${this.#zoom})`;
    // A tiny picture is easier to read smoothed; someone who zooms in wants the true pixels.
    image.classList.toggle("coarse", this.#zoom > 1 && scale > 4);
  }

  // A large image comes reduced, and is fetched whole at the first zoom.
  async #sharpen() {
    const image = this.#image;
    if (!image || image.dataset.whole || Math.max(image.naturalWidth, image.naturalHeight) < PREVIEW_SIDE) return;
    const whole = Object.assign(new Image(), { alt: image.alt });
    whole.dataset.whole = image.dataset.whole = "true";
    whole.src = image.src.replace(/side=\d+$/, `side=${FULL_SIDE}`);
    if (!(await whole.decode().then(() => true, () => false)) || this.#image !== image) return;
    image.replaceWith(whole);
    this.#image = whole;
    this.#place();
  }
}
