// Zooming and panning, by wheel, drag, pinch or key.

import { Levels } from "./levels.js";
import { FULL_SIDE, loadFirst, loadPreview, PREVIEW_SIDE } from "./previews.js";
import { sheetLayer } from "./sheet.js";
import { element } from "./text.js";

const MOST_ZOOM = 64;
const SHARPENING = {
  waiting: "Reduced resolution. Loading the full image…",
  failed: "Reduced resolution: the full image could not be loaded. Zoom to try again.",
};
const WINDOWING = {
  waiting: "Changing the window…",
  failed: "The window was not changed: the image could not be loaded. Set it again.",
};

export class Viewer {
  // A Brush, which has the main button and a single finger while it is `active`.
  tool = null;
  #toolPointer = null;
  #layers = null;
  #heatmap = null;
  #captions = [];
  #sheet = null;
  #zoom = 1;
  #x = 0;
  #y = 0;
  #image = null;
  // The image asked for last: its `url`, and the side and window that are `shown` and `wanted`.
  #source = null;
  #pointers = new Map();
  #levels = new Levels((window) => this.#setWindow(window));

  constructor(stage) {
    this.stage = stage;
    stage.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-event.deltaY / 400), this.#fromCentre(event));
    }, { passive: false });
    stage.addEventListener("dblclick", (event) => {
      if (!this.tool?.active) this.#zoom > 1 ? this.fit() : this.zoomBy(3, this.#fromCentre(event));
    });
    stage.addEventListener("contextmenu", (event) => this.tool?.active && event.preventDefault());
    stage.addEventListener("pointerdown", (event) => {
      if (!this.#image) return;
      stage.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.#fromCentre(event));
      this.#press(event);
    });
    stage.addEventListener("lostpointercapture", ({ pointerId }) => {
      this.#pointers.delete(pointerId);
      if (pointerId !== this.#toolPointer) return;
      this.#toolPointer = null;
      this.tool?.finish();
    });
    stage.addEventListener("pointermove", (event) => this.#drag(event));
    new ResizeObserver(() => this.#place()).observe(stage);
  }

  // An element to lay over the image and move with it, or null.
  setLayers(layers) {
    this.#layers?.remove();
    this.#layers = layers;
    if (layers && this.#image) (this.#heatmap ?? this.#image).after(layers);
    this.#place();
  }

  // The same for a picture that lies between the image and those layers.
  setHeatmap(heatmap) {
    this.#heatmap?.remove();
    this.#heatmap = heatmap;
    if (heatmap) this.#image?.after(heatmap);
    this.#place();
  }

  // One for each image of a study, to follow its number. A single image has none.
  setCaptions(captions) {
    this.#captions = captions;
    if (this.#image) this.#draw();
    this.#place();
  }

  showText(content) {
    this.#image = this.#source = null;
    this.#levels.show(null);
    this.stage.replaceChildren(content);
  }

  // Resolves to whether the image is on the screen.
  async show(url, preloaded) {
    if (this.#image && this.#source.url === url) return true;
    this.showText("Loading the image…");
    const source = (this.#source = { url });
    const loaded = (await preloaded) ?? (await loadFirst(url));
    if (this.#source !== source) return false;
    if (!loaded) {
      this.showText(element("p", "The image could not be loaded. Reload the page to try again, skip the case, or mark it unusable."));
      return false;
    }
    source.shown = { side: PREVIEW_SIDE, window: loaded.chosen ?? null };
    source.wanted = { ...source.shown };
    this.#image = loaded.image;
    this.#levels.show(loaded.ranges);
    this.#draw();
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

  #draw(...remarks) {
    this.#sheet = this.#captions.length ? sheetLayer(this.#image, this.#captions) : null;
    this.stage.replaceChildren(this.#image, this.#heatmap ?? "", this.#layers ?? "", this.#sheet ?? "", ...remarks);
  }

  #press(event) {
    // A second finger means that the first began a pinch, and not a stroke.
    if (this.#toolPointer !== null) this.tool?.cancel();
    const paints = this.tool?.active && event.button === 0 && this.#pointers.size === 1;
    this.#toolPointer = paints ? event.pointerId : null;
    if (!paints) return;
    this.tool.moveTo(event, false);
    this.tool.moveTo(event, true);
  }

  #drag(event) {
    const painting = event.pointerId === this.#toolPointer;
    if (this.#image) this.tool?.moveTo(event, painting);
    const before = this.#pointers.get(event.pointerId);
    if (!before) return;
    const now = this.#fromCentre(event);
    const other = [...this.#pointers.values()].find((point) => point !== before);
    this.#pointers.set(event.pointerId, now);
    if (painting) return;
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
    for (const moved of [image, this.#heatmap, this.#layers, this.#sheet].filter(Boolean)) {
      moved.style.transform = `translate(${this.#x}px, ${this.#y}px) scale(${this.#zoom})`;
      // A tiny picture is easier to read smoothed; someone who zooms in wants the true pixels.
      moved.classList.toggle("coarse", this.#zoom > 1 && scale > 4);
    }
    this.tool?.show();
  }

  // A large image comes reduced, and is fetched whole at the first zoom.
  #sharpen() {
    const [image, source] = [this.#image, this.#source];
    if (!image) return;
    if (Math.max(image.naturalWidth, image.naturalHeight) >= PREVIEW_SIDE) source.wanted.side = FULL_SIDE;
    this.#fetchWanted();
  }

  #setWindow(window) {
    if (!this.#image) return;
    // At the size that fits, the reduced image is enough, and comes sooner.
    this.#source.wanted = { window, side: this.#zoom > 1 ? this.#source.wanted.side : PREVIEW_SIDE };
    this.#fetchWanted();
  }

  // One request at a time, for the latest size and window asked for. Until it has come, the page says so.
  async #fetchWanted() {
    const source = this.#source;
    if (source.fetching) return;
    source.fetching = true;
    while (source.shown.side !== source.wanted.side || source.shown.window !== source.wanted.window) {
      const wanted = { ...source.wanted };
      const words = wanted.window === source.shown.window ? SHARPENING : WINDOWING;
      const remark = Object.assign(element("p", words.waiting), { className: "notice warn reduced" });
      this.#draw(remark);
      const loaded = await loadPreview(source.url, wanted.side, wanted.window);
      if (this.#source !== source) return;
      if (!loaded) {
        remark.textContent = words.failed;
        break;
      }
      source.shown = wanted;
      this.#image = loaded.image;
      this.#draw();
      this.#place();
    }
    source.fetching = false;
  }
}
