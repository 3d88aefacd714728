// The answer is a mask: the model's, one corrected with the brush, or one from a file.

import { NUMBER_KEYS } from "../../review/choices.js";
import { Editor, registerEditor } from "../../review/editor.js";
import { byId, element } from "../../review/text.js";
import { Brush } from "./brush.js";
import { Drawing } from "./drawing.js";
import { Overlay, readGrey } from "./overlay.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

class Segmentation extends Editor {
  #claim = null;
  #page;
  #overlay;
  #drawing = null;
  // The model's mask as text, once the reviewer has seen it.
  #suggested = null;
  // An unsaved mask from earlier, and the mask that the case opened with. Both are text, if known.
  #unsaved = null;
  #opened = null;
  #brush = new Brush(this.viewer.stage, byId("brush-size"), byId("brush-pixels"));
  keys = {
    ...Object.fromEntries(NUMBER_KEYS.map((key, number) => [key, () => this.#pick(number)])),
    ...Object.fromEntries(Object.entries(ARROWS).map(([key, way]) => [`Shift+${key}`, () => this.#brush.nudge(way)])),
    " ": () => this.#brush.dab(),
    v: () => this.#pick(null),
    a: () => byId("mask-right").click(),
    "[": () => this.#brush.resize(-1),
    "]": () => this.#brush.resize(1),
    ",": () => this.#brush.resize(-1),
    ".": () => this.#brush.resize(1),
    "Ctrl+z": () => byId("stroke-undo").click(),
    "Ctrl+y": () => byId("stroke-redo").click(),
    e: () => byId("mask-empty").click(),
    r: () => byId("mask-model").click(),
    o: () => this.#switch(0).click(),
    d: () => this.#switch(1).click(),
  };

  constructor(parts) {
    super(parts);
    const onClick = (id, action) => byId(id).addEventListener("click", action);
    onClick("stroke-undo", () => this.#drawing.undo());
    onClick("stroke-redo", () => this.#drawing.redo());
    onClick("mask-empty", () => this.#replace(() => this.#fetch("empty-mask")));
    onClick("mask-model", () => this.#replace(() => this.#suggestion()));
    onClick("mask-unsaved", () => this.#replace(() => this.#unsaved));
    onClick("mask-right", () => this.#showMask());
    onClick("mask-upload", () => byId("mask-file").click());
    byId("mask-file").addEventListener("change", ({ target }) => {
      const [body] = target.files;
      if (body) this.#replace(() => this.#fetch("mask", { method: "POST", body }));
      // So that the same file can be picked again once it is mended.
      target.value = "";
    });
    // The filters offer this choice only once a model with masks has been served.
    const firstMask = byId("first-mask");
    if (firstMask) {
      firstMask.value = localStorage.firstMask ?? "model";
      firstMask.form.addEventListener("submit", () => (localStorage.firstMask = firstMask.value));
    }
  }

  async open(claim, draft, page) {
    [this.#claim, this.#page] = [claim, page];
    this.#overlay = new Overlay(claim.classes);
    byId("overlay-switches").replaceChildren(this.#overlay.switches);
    this.#switch(1).parentElement.hidden = true;
    this.#switch(0).addEventListener("change", ({ target }) => this.#followSwitch(target.checked));
    this.#listClasses();
    this.viewer.setLayers(this.#overlay.layers);
    // Until it is on the screen, this is the only copy.
    this.#unsaved = claim.readOnly ? null : draft?.mask;
    byId("mask-unsaved").hidden = !(this.#unsaved && claim.case.verdict?.mask_sha256);
    const png = await this.#first(this.#unsaved);
    const grey = png && (await readGrey(png));
    if (this.#claim !== claim || !grey) return;
    this.#opened = png instanceof Blob ? null : png;
    if (png === this.#suggested) this.#unsaved = null;
    this.#drawing = new Drawing(grey, (box) => this.#changed(box));
    this.#overlay.showMask(grey);
  }

  ready() {
    byId("mask-tools").disabled = false;
    this.#brush.use(this.#drawing, this.#overlay.layers);
    this.viewer.tool = this.#brush;
    if (this.#corrected) this.#changed();
  }

  close() {
    this.#claim = this.#drawing = this.#suggested = this.#unsaved = this.#opened = this.viewer.tool = null;
    byId("mask-tools").disabled = byId("stroke-undo").disabled = byId("stroke-redo").disabled = true;
    this.#brush.use(null);
    this.viewer.setLayers(null);
  }

  draft() {
    if (this.#drawing?.edited) return { mask: this.#drawing.png() };
    return this.#unsaved ? { mask: this.#unsaved } : {};
  }

  draftOf({ mask }) {
    return { mask };
  }

  hasUnsavedWork() {
    return Boolean(this.draft().mask);
  }

  verdict(answer) {
    return { ...answer, mask: (!this.#drawing.edited && this.#opened) || this.#drawing.png() };
  }

  saveText() {
    if (this.#corrected) return "Save corrections";
    if (this.#claim.case.verdict?.mask_sha256) return "Keep this mask";
    return this.#opened ? "Save the model's mask" : "Save an empty mask";
  }

  showOpinion({ mask, maps, map_ranges: ranges }) {
    const overlay = this.#overlay;
    this.#suggested = mask;
    this.#switch(1).parentElement.hidden = !maps;
    if (maps) readGrey(maps.predictive_entropy).then((grey) => overlay.showDoubt(grey, ranges.predictive_entropy));
    return [];
  }

  // Whether the mask on the screen is the reviewer's own unsaved work.
  get #corrected() {
    return this.#drawing?.edited || (this.#opened !== null && this.#opened === this.#unsaved);
  }

  // The mask that the case opens with, as text or as a file. No draft stands in for a stored one.
  async #first(unsaved) {
    const { case: { id, verdict }, readOnly, blind } = this.#claim;
    if (verdict?.mask_sha256) {
      const { queue } = this.#page;
      return queue.file(queue.url(`${id}/mask?revision=${verdict.revision}`));
    }
    if (readOnly) return null;
    if (blind || localStorage.firstMask === "empty") return unsaved ?? this.#fetch("empty-mask");
    const suggested = await this.#suggestion();
    return unsaved ?? suggested;
  }

  async #suggestion() {
    if (!this.#suggested) await this.#page.reveal();
    return this.#suggested;
  }

  #fetch(route, options) {
    const { queue } = this.#page;
    return queue.file(`${queue.root}/review/cases/${this.#claim.case.id}/${route}`, options);
  }

  #replace(load) {
    this.#page.runAction(async () => this.#drawing.replace(await readGrey(await load())));
  }

  #showMask() {
    if (!this.#switch(0).checked) this.#switch(0).click();
  }

  // Nobody should save a mask without seeing it.
  #followSwitch(shown) {
    if (!shown && this.choices.chosen?.outcome === "label") this.choices.choose(null);
    if (shown && !this.choices.chosen && this.#corrected) this.choices.choose({ outcome: "label" });
  }

  #changed(box) {
    this.#showMask();
    this.#overlay.showMask(this.#drawing.grey, box);
    byId("stroke-undo").disabled = !this.#drawing.canUndo;
    byId("stroke-redo").disabled = !this.#drawing.canRedo;
    this.choices.choose({ outcome: "label" });
  }

  #switch(number) {
    return this.#overlay.switches.querySelectorAll("input")[number];
  }

  #listClasses() {
    const tool = (number, key, ...words) => {
      const button = element("button", ...(key ? [element("kbd", key)] : []), ...words);
      button.addEventListener("click", () => this.#pick(number));
      return button;
    };
    const { classes } = this.#claim;
    const brushes = classes.map((name, number) => tool(number, NUMBER_KEYS[number], this.#overlay.swatch(number), name));
    byId("brushes").replaceChildren(tool(null, "V", "Move the image"), ...brushes);
    this.#pick(null);
  }

  // The number of the class to paint with, or null to move the image.
  #pick(number) {
    if (number >= this.#claim.classes.length) return;
    this.#brush.pick(number);
    for (const [place, button] of [...byId("brushes").children].entries()) button.ariaPressed = place === (number ?? -1) + 1;
  }
}

registerEditor("segmentation", Segmentation);
