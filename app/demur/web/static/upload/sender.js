// Sending each image on its own, a few at a time, so that one slow request holds up no other.

import { entriesIn, unassessed } from "./results.js";

const AT_ONCE = 3;
const PATIENCE_MS = 60_000;
const HEATMAP_PATIENCE_MS = 10 * 60_000;
// A larger file gets longer: as long as it takes at this rate.
const SLOW_BYTES_A_MS = 20;

export class Sender {
  #waiting = [];
  #running = 0;

  // `onOutcome` is given the waiting entry, and the one that takes its place.
  constructor({ form, onOutcome }) {
    Object.assign(this, { form, onOutcome });
  }

  send(entries) {
    this.#waiting.push(...entries);
    while (this.#running < AT_ONCE && this.#waiting.length) this.#work();
  }

  async #work() {
    this.#running += 1;
    while (this.#waiting.length) {
      const entry = this.#waiting.shift();
      this.onOutcome(entry, await this.#assess(entry.job));
    }
    this.#running -= 1;
  }

  async #assess(job) {
    const failed = (message) => unassessed("failed", job.name, message);
    // With its job, an entry can be sent again. The service then makes no second case.
    const failedForNow = (message) => ({ ...failed(message), job });
    const { maxMb } = this.form.dataset;
    if (job.value.size > maxMb * 1e6) return failed(`The file is larger than the limit of ${maxMb} MB an image.`);
    try {
      const response = await this.#post(job);
      if (response.status === 401) return { ...failedForNow("You have been signed out."), signedOut: true };
      const text = await response.text();
      const [entry] = entriesIn(new DOMParser().parseFromString(text, "text/html"));
      if (entry && response.ok) return entry;
      const message = entry?.row.querySelector(".why").textContent ?? explain(text, response.status);
      return response.status >= 500 || response.status === 408 ? failedForNow(message) : failed(message);
    } catch (error) {
      if (error.name === "TimeoutError") return failedForNow("The service did not answer in time.");
      return failedForNow("The file could not be sent. Check that it is a file, and that the service is running.");
    }
  }

  #post({ field, value, policy, tags, visit, heatmap }) {
    const body = new FormData();
    for (const pair of Object.entries({ policy, visit, [field]: value })) body.set(...pair);
    for (const tag of tags) body.append("tag", tag);
    if (heatmap) body.set("heatmap", "on");
    const url = new URL(this.form.action);
    url.searchParams.set("cards_only", "true");
    const signal = AbortSignal.timeout(Math.round((heatmap ? HEATMAP_PATIENCE_MS : PATIENCE_MS) + (value.size ?? 0) / SLOW_BYTES_A_MS));
    return fetch(url, { method: "POST", body, signal });
  }
}

// A refusal that came before the page's own code, or from a proxy.
function explain(text, status) {
  const unexplained = `The service answered with status ${status}.`;
  try {
    return JSON.parse(text).detail ?? unexplained;
  } catch {
    return unexplained;
  }
}
