// The reviewer's side of the queue: the case in hand, the one preloaded, and their leases.

export const PREVIEW_SIDE = 2048;

export class Refusal extends Error {
  constructor({ detail, code }) {
    super(detail);
    this.code = code;
  }

  // Someone else has the case, has answered it or has deleted it.
  get lostCase() {
    return ["case_held", "stale_revision", "unknown_case"].includes(this.code);
  }
}

export class Queue {
  current = null;
  left = 0;
  skipped = [];
  #next = null;

  constructor({ root, reviewer, filters, mostSkipped }) {
    Object.assign(this, { root, reviewer, filters, mostSkipped });
  }

  url(path) {
    return `${this.root}/v1/cases/${path}`;
  }

  async post(path, body = {}, options = {}) {
    const query = this.reviewer ? `?${new URLSearchParams({ reviewer: this.reviewer })}` : "";
    const response = await fetch(this.url(path) + query, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(30_000),
      ...options,
    }).catch(() => {
      throw new Refusal({ detail: "The service cannot be reached. Nothing was lost; try again." });
    });
    if (response.ok) return response.status === 204 ? null : response.json();
    const unexplained = { detail: `The service answered with status ${response.status}.` };
    throw new Refusal(await response.json().catch(() => unexplained));
  }

  async #claim(more) {
    const claim = await this.post("claim", { ...this.filters, skip: this.skipped, ...more });
    this.left = claim.left;
    if (!claim.case) return null;
    const image = Object.assign(new Image(), { alt: "The image to review" });
    image.src = this.url(`${claim.case.id}/preview?side=${PREVIEW_SIDE}`);
    const loaded = image.decode().then(() => true, () => false);
    return { ...claim, image, loaded, claimedAt: Date.now() };
  }

  // Resolves once the following case is claimed too. A failure there is met again in `advance`.
  preload() {
    if (this.current && !this.#next) {
      const skip = [...this.skipped, this.current.case.id].slice(-this.mostSkipped);
      this.#next = this.#claim({ skip }).catch(() => null);
    }
    return this.#next;
  }

  async advance() {
    const next = await this.#next;
    this.current = this.#next = null;
    const stale = next && Date.now() - next.claimedAt > 500 * next.lease_seconds;
    this.current = (stale ? await this.#renew(next).catch(() => null) : next) ?? (await this.#claim());
  }

  // Go to a named case. The one in hand becomes the next.
  async open(id) {
    const wanted = await this.#claim({ case: id });
    const [interrupted, next] = [this.current, await this.#next];
    if (next && next.case.id !== id) this.#release(next);
    this.#next = interrupted && interrupted.case.id !== id ? Promise.resolve(interrupted) : null;
    this.current = wanted;
  }

  skip() {
    this.skipped = [...this.skipped, this.current.case.id].slice(-this.mostSkipped);
    return this.#release(this.current);
  }

  async #renew(claim) {
    const renewed = await this.post("claim", { ...this.filters, case: claim.case.id });
    if (renewed.case.revision !== claim.case.revision) {
      // Answered by someone else while the lease had lapsed.
      await this.#release(claim);
      return null;
    }
    return Object.assign(claim, { claimedAt: Date.now() });
  }

  // The preloaded case is left to lapse, so that a long look at one image holds up no other.
  async keepCurrent() {
    const claim = this.current;
    if (claim && Date.now() - claim.claimedAt > 333 * claim.lease_seconds) await this.#renew(claim);
  }

  #release(claim) {
    return this.post(`${claim.case.id}/release`, {}, { keepalive: true, signal: null }).catch(() => {});
  }

  async releaseAll() {
    const [current, next] = [this.current, this.#next];
    this.current = this.#next = null;
    await Promise.all([current && this.#release(current), next?.then((claim) => claim && this.#release(claim))]);
  }
}
