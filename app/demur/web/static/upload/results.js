// The results: a table with a row for each image, and the card of one of them. The server draws both.
// An entry has a `kind`, its `row`, and its `card` as HTML, since hundreds of live cards would be slow.
// Its `source` tells the file that was chosen from others.

import { hasMask, packMasks } from "./masks.js";

const WORDS = { accepted: "accepted", referred: "referred", failed: "not assessed", waiting: "waiting" };
const LEFT = "The page was left before its result came. Choose the file again; it will not be queued twice.";

const byId = (id) => document.getElementById(id);
const nameOf = (entry) => entry.row.querySelector(".name").textContent;

function parse(html) {
  return Object.assign(document.createElement("template"), { innerHTML: html }).content.firstElementChild;
}

function saveFile(file, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function entriesIn(page) {
  return [...page.querySelectorAll("#rows tr")].map((row) => ({
    kind: row.className,
    row,
    card: page.getElementById(`result-${row.dataset.id}`).outerHTML,
  }));
}

// An entry for an image that the server has not drawn. Text reaches it only through `textContent`.
export function unassessed(kind, name, message) {
  const { content } = byId("unassessed");
  const [row, card] = ["tr", ".card"].map((part) => content.querySelector(part).cloneNode(true));
  for (const part of [row, card]) {
    part.classList.add(kind);
    part.querySelector(".badge").textContent = kind === "waiting" ? "Waiting" : "Not assessed";
    part.querySelector(".name").textContent = name;
    part.querySelector(".why").textContent = message;
  }
  // A spreadsheet runs no cell that starts with a letter, a digit or an apostrophe.
  const cell = (text) => `"${/^[\p{L}\p{N}]/u.test(text) ? "" : "'"}${text.replaceAll('"', '""')}"`;
  const empty = ",".repeat(byId("download").dataset.columns.split(",").length - 2);
  row.dataset.csv = JSON.stringify(`${cell(name)},${cell(message || "No result yet.")}${empty}\r\n`);
  return { kind, row, card: card.outerHTML };
}

export class Results {
  // The latest upload first.
  entries = [];
  #shown = null;

  constructor() {
    byId("rows").addEventListener("click", (event) => {
      const link = event.target.closest("a");
      if (link && !link.matches(".open")) return;
      event.preventDefault();
      this.#show(this.entries.find(({ row }) => row.contains(event.target)));
      byId("cards").firstElementChild?.focus({ preventScroll: true });
      byId("cards").querySelector("header")?.scrollIntoView({ block: "nearest" });
    });
    byId("result-filters").addEventListener("input", () => this.#update());
    byId("download").addEventListener("click", () => this.#download());
    byId("download-masks").addEventListener("click", () => this.#downloadMasks());
  }

  // Take over what the server has drawn, ahead of what was kept from an earlier look at the page.
  start(kept) {
    const drawn = entriesIn(document).map((entry) => ({ ...entry, passing: entry.kind === "failed" }));
    const earlier = (kept?.entries ?? []).map((entry) => ({ ...entry, row: parse(entry.row) }));
    this.entries = [...drawn, ...earlier];
    byId("rows").replaceChildren(...this.entries.map(({ row }) => row));
    this.#show(drawn[0] ?? earlier[kept?.shown] ?? earlier[0]);
    this.#update();
  }

  toKeep() {
    const lasting = this.entries.filter(({ passing }) => !passing);
    const entries = lasting.map((entry) => {
      const { kind, row, card } = entry.kind === "waiting" ? unassessed("failed", nameOf(entry), LEFT) : entry;
      return { kind, row: row.outerHTML, card, source: entry.source };
    });
    return { entries, shown: lasting.indexOf(this.#shown) };
  }

  hasUnsent() {
    return this.entries.some(({ kind }) => kind === "waiting");
  }

  add(entries) {
    // A file that is chosen again takes the place of its row that has no result.
    const sources = new Set(entries.map(({ source }) => source));
    const isReplaced = ({ kind, source }) => kind === "failed" && source && sources.has(source);
    for (const { row } of this.entries.filter(isReplaced)) row.remove();
    this.entries = [...entries, ...this.entries.filter((entry) => !isReplaced(entry))];
    byId("rows").prepend(...entries.map(({ row }) => row));
    byId("rows").closest(".scroll").scrollTop = 0;
    byId("kind").value = byId("words").value = "";
    this.#show(entries[0]);
    this.#update();
  }

  replace(old, entry) {
    // The same file sent twice has one result.
    const { id } = entry.row.dataset;
    const twin = id && this.entries.find(({ row }) => row.dataset.id === id);
    if (twin) twin.row.remove();
    this.entries = this.entries.filter((each) => each !== twin).map((each) => (each === old ? entry : each));
    const focused = old.row.contains(document.activeElement);
    old.row.replaceWith(entry.row);
    if (focused) entry.row.querySelector(".open").focus();
    if ([old, twin].includes(this.#shown)) this.#show(entry);
    this.#update(entry);
  }

  clear() {
    this.entries = this.entries.filter(({ kind }) => kind === "waiting");
    byId("rows").replaceChildren(...this.entries.map(({ row }) => row));
    this.#show(this.entries[0]);
    this.#update();
  }

  #show(entry) {
    this.#shown = entry ?? null;
    for (const row of byId("rows").querySelectorAll("[aria-current]")) row.removeAttribute("aria-current");
    entry?.row.setAttribute("aria-current", "true");
    const card = entry && parse(entry.card ?? byId("not-kept").innerHTML);
    byId("cards").replaceChildren(...(card ? [card] : []));
  }

  #update(latest) {
    const [kind, words] = [byId("kind").value, byId("words").value.trim().toLowerCase()];
    const named = ({ row }) => [...row.querySelectorAll(".name, .label")].some((part) => part.textContent.toLowerCase().includes(words));
    for (const entry of this.entries) entry.row.hidden = Boolean((kind && entry.kind !== kind) || (words && !named(entry)));
    const listed = this.entries.filter(({ row }) => !row.hidden);
    if (!listed.includes(this.#shown)) this.#show(listed[0]);
    byId("results").hidden = !this.entries.length;
    byId("retry").hidden = !this.entries.some(({ kind, job }) => kind === "failed" && job);
    byId("download").disabled = !listed.length;
    const masks = listed.filter(hasMask).length;
    Object.assign(byId("download-masks"), { hidden: masks < 2, textContent: `Download ${masks} masks` });

    const counts = Object.entries(WORDS).map(([key, word]) => [this.entries.filter((entry) => entry.kind === key).length, word]);
    const sentences = [counts.filter(([count]) => count).map((pair) => pair.join(" ")).join(", ")];
    if (listed.length < this.entries.length) sentences.push(`${listed.length} shown`);
    byId("status").textContent = sentences.join("; ");
    if (latest && !this.hasUnsent()) this.#announce(latest);
  }

  // For screen readers, once everything has come.
  #announce(latest) {
    const answer = latest.row.querySelector(".label, .why")?.textContent ?? "no answer";
    byId("announcement").textContent = `${nameOf(latest)}: ${answer}, ${WORDS[latest.kind]}. In all, ${byId("status").textContent}.`;
  }

  // The rows that the filter shows. The byte order mark tells Excel that the file is UTF-8.
  #download() {
    const lines = this.entries.filter(({ row }) => !row.hidden).map(({ row }) => JSON.parse(row.dataset.csv));
    saveFile(new Blob(["\ufeff", byId("download").dataset.columns, "\r\n", ...lines], { type: "text/csv" }), "results.csv");
  }

  async #downloadMasks() {
    const cards = this.entries.filter((entry) => !entry.row.hidden && hasMask(entry)).map(({ card }) => parse(card));
    const file = await packMasks(cards, byId("upload").dataset.root).catch(() => null);
    byId("no-download").hidden = Boolean(file);
    if (file) saveFile(file, "masks.zip");
  }
}
