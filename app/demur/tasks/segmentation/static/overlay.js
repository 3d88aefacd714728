// A mask and the doubtful regions, laid over a picture. The page also needs overlay.css.
// A "grey" is { width, height, values }, with one byte a pixel, row by row.

export const IGNORED = 255;
// Its colour in a file, as in images/masks.py. As white, it could be read as the second of two classes.
export const IGNORED_IN_FILE = [224, 224, 192];
// None of them is near the doubt's yellow.
const CLASS_COLOURS = [
  [0, 190, 255], [255, 70, 160], [40, 210, 110], [150, 110, 255], [240, 60, 50], [30, 90, 255],
  [0, 140, 130], [255, 170, 220], [150, 90, 50], [170, 240, 230], [140, 0, 110], [30, 110, 30],
];
const IGNORED_COLOUR = [128, 128, 128];
const DOUBT_COLOUR = [255, 214, 0];
const [FILL_OPACITY, EDGE_OPACITY, DOUBT_OPACITY] = [90, 235, 230];

const make = (tag, properties = {}) => Object.assign(document.createElement(tag), properties);

// Takes a Blob, or base64 text as in a reply. A pixel that is not grey is an ignored one.
export async function readGrey(png) {
  const file = png instanceof Blob ? png : new Blob([Uint8Array.from(atob(png), (letter) => letter.charCodeAt(0))]);
  const bitmap = await createImageBitmap(file, { colorSpaceConversion: "none" });
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0);
  const { data } = context.getImageData(0, 0, width, height);
  const values = new Uint8Array(width * height);
  for (let at = 0; at < values.length; at += 1) values[at] = data[4 * at] === data[4 * at + 2] ? data[4 * at] : IGNORED;
  return { width, height, values };
}

export class Overlay {
  #mask = make("canvas");
  #doubt = make("canvas");
  #colours;

  // Put `layers` in a positioned element that has the picture's own box, and `switches` anywhere.
  constructor(classes) {
    const coloured = classes.filter((name) => name.toLowerCase() !== "background");
    this.#colours = classes.map((name) => CLASS_COLOURS[coloured.indexOf(name) % CLASS_COLOURS.length]);
    this.#colours[IGNORED] = IGNORED_COLOUR;
    this.layers = make("div", { className: "overlay-layers", ariaHidden: "true" });
    this.layers.append(this.#mask, this.#doubt);
    this.switches = make("div", { className: "overlay-switches" });
    this.switches.append(switchFor(this.#mask, "Mask"), switchFor(this.#doubt, "Doubtful regions", swatch(DOUBT_COLOUR)));
  }

  // A small square in the colour of the class with this number. The background's is empty.
  swatch(number) {
    return swatch(this.#colours[number]);
  }

  // After an edit, give the `box` that changed as [left, top, right, bottom], to draw only that.
  showMask({ width, height, values }, box) {
    if (!box) Object.assign(this.#mask, { width, height });
    // An edit also changes which of its neighbours are edges.
    const [left, top] = (box ?? [0, 0]).slice(0, 2).map((start) => Math.max(0, Math.floor(start) - 1));
    const [right, bottom] = [width, height].map((end, axis) => Math.min(end, Math.ceil(box?.[2 + axis] ?? end) + 1));
    if (right <= left || bottom <= top) return;
    const image = new ImageData(right - left, bottom - top);
    for (let y = top, to = 0; y < bottom; y += 1) {
      for (let x = left; x < right; x += 1, to += 4) {
        const at = y * width + x;
        const value = values[at];
        const colour = this.#colours[value];
        if (!colour) continue;
        const edge =
          (x > 0 && values[at - 1] !== value) || (x < width - 1 && values[at + 1] !== value) ||
          (y > 0 && values[at - width] !== value) || (y < height - 1 && values[at + width] !== value);
        paint(image.data, to, colour, edge ? EDGE_OPACITY : FILL_OPACITY);
      }
    }
    this.#mask.getContext("2d").putImageData(image, left, top);
  }

  // The map of predictive entropy, in which white stands for `whiteEntropy`. It may be of another
  // size than the mask. A pixel is fully marked when it is as doubtful as a toss between two classes.
  showDoubt({ width, height, values }, whiteEntropy) {
    const doubtOf = (grey) => Math.min(1, ((grey / 255) * whiteEntropy) / Math.LN2);
    const opacities = Uint8Array.from({ length: 256 }, (_, grey) => DOUBT_OPACITY * doubtOf(grey) ** 3);
    const image = new ImageData(width, height);
    for (let at = 0; at < values.length; at += 1) paint(image.data, 4 * at, DOUBT_COLOUR, opacities[values[at]]);
    Object.assign(this.#doubt, { width, height }).getContext("2d").putImageData(image, 0, 0);
  }
}

function paint(data, at, colour, opacity) {
  data[at] = colour[0];
  data[at + 1] = colour[1];
  data[at + 2] = colour[2];
  data[at + 3] = opacity;
}

function swatch(colour) {
  const square = make("span", { className: "overlay-swatch" });
  if (colour) square.style.background = `rgb(${colour})`;
  return square;
}

function switchFor(layer, words, ...extra) {
  const box = make("input", { type: "checkbox", checked: true });
  box.addEventListener("change", () => (layer.hidden = !box.checked));
  const label = make("label");
  label.append(box, words, ...extra);
  return label;
}
