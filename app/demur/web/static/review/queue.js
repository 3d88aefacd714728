// The reviewer's side of the queue: the case on the screen, the one preloaded, and their leases.

import { loadFirst } from "./previews.js";

const PATIENCE_MS = 30_000;
// A large mask gets more time, as much as the service allows it.
const SLOWEST_BYTES_A_MS = 8;

export class Refusal extends Error {
  constructor({ detail, code }, status) {
    super(detail);
    this.code = code;
    // With no reply, or a failure of the service or a proxy, the request may have taken effect.
    this.uncertain = !(status < 500);
    // Someone else has the case or has answered it.
    this.conflict = status === 409;
    this.deleted = code === "unknown_case";
  }
}

const secondsSince = (claim) => (Date.now() - claim.claimedAt) / 1000;

export class Queue {
  current = null;
  left = 0;
  skipped = [];
  #next = null;

  // `onReply` is called whenever the service has answered a request without an error.
  constructor({ root, reviewer, filters, mostSkipped, onReply }) {
    Object.assign(this, { root, reviewer, filters, mostSkipped, onReply });
  }

  url(path) {
    return `${this.root}/v1/cases/${path}`;
  }

  post(path, body = {}, options = {}) {
    const url = `${this.url(path)}?${new URLSearchParams({ reviewer: this.reviewer })}`;
    const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    return this.#request(url, { ...request, ...options }, (response) => response.json());
  }

  // Resolves to a Blob.
  file(url, options = {}) {
    return this.#request(url, options, (response) => response.blob());
  }

  async #request(url, options, read) {
    const unreachable = () => {
      throw new Refusal({ detail: "The service cannot be reached. Try again.", code: "unreachable" });
    };
    const sending = (options.body?.length ?? options.body?.size ?? 0) / SLOWEST_BYTES_A_MS;
    const signal = AbortSignal.timeout(PATIENCE_MS + Math.round(sending));
    const response = await fetch(url, { signal, ...options }).catch(unreachable);
    if (!response.ok) {
      const unexplained = { detail: `The service answered with status ${response.status}.` };
      throw new Refusal(await response.json().catch(() => unexplained), response.status);
    }
    const reply = response.status === 204 ? null : await read(response).catch(unreachable);
    this.onReply();
    return reply;
  }

  async #ask(more) {
    const claim = await this.post("claim", { ...this.filters, ...more });
    this.left = claim.left;
    return claim.case && { ...claim, claimedAt: Date.now() };
  }

  // The case as it is stored now. This takes no lease.
  look(id) {
    return this.#ask({ case: id, look: true });
  }

  answeredByAnother(claim) {
    return Boolean(claim.case.verdict) && claim.case.verdict.reviewer !== this.reviewer;
  }

  // Resolves once the following case is claimed too. A failure there is met again in `advance`.
  preload() {
    if (this.current && !this.current.readOnly && !this.#next) {
      const skip = [...this.skipped, this.current.case.id].slice(-this.mostSkipped);
      const withImage = (claim) =>
        claim?.case.has_image ? { ...claim, image: loadFirst(this.url(`${claim.case.id}/preview`)) } : claim;
      this.#next = this.#ask({ skip }).then(withImage, () => null);
    }
    return this.#next;
  }

  async advance() {
    let next = await this.#next;
    this.current = this.#next = null;
    if (next && secondsSince(next) > next.lease_seconds / 2 && !(await this.#renew(next).catch(() => false))) next = null;
    // A lost reply or a crashed tab leaves cases leased to this reviewer and shown nowhere.
    this.current = next ?? (await this.#ask({ skip: this.skipped, include_own: true }));
  }

  // Go to a named case; the one on the screen becomes the next. It is read-only while it is locked, or
  // has someone else's verdict. To correct that verdict, give the revision at which it was seen.
  async open(id, correcting = null) {
    const readOnly = (claim) =>
      Boolean(claim.locked) || (this.answeredByAnother(claim) && claim.case.revision !== correcting);
    let wanted = await this.look(id);
    if (!readOnly(wanted)) wanted = await this.#ask({ case: id });
    const [interrupted, next] = [this.current, await this.#next];
    const keep = interrupted && interrupted.case.id !== id && !interrupted.readOnly ? interrupted : next;
    if (next && next !== keep && next.case.id !== id) this.#release(next);
    this.#next = keep && keep.case.id !== id ? Promise.resolve(keep) : null;
    this.skipped = this.skipped.filter((other) => other !== id);
    this.current = { ...wanted, readOnly: readOnly(wanted) };
  }

  skip() {
    this.skipped = [...this.skipped, this.current.case.id].slice(-this.mostSkipped);
    return this.#release(this.current);
  }

  // Resolves to false if someone changed the case while its lease had lapsed.
  async #renew(claim) {
    const renewed = await this.#ask({ case: claim.case.id });
    claim.claimedAt = renewed.claimedAt;
    if (renewed.case.revision === claim.case.revision) return true;
    await this.#release(claim);
    return false;
  }

  // Resolves to false if the case on the screen is out of date. The preloaded case is left to lapse,
  // so that a long look at one image holds up no other.
  async keepCurrent() {
    const claim = this.current;
    if (!claim) return true;
    if (!claim.readOnly) return secondsSince(claim) < claim.lease_seconds / 3 || this.#renew(claim);
    const now = await this.look(claim.case.id);
    return now.case.revision === claim.case.revision && now.locked === claim.locked;
  }

  #release(claim) {
    return this.post(`${claim.case.id}/release`, {}, { keepalive: true }).catch(() => {});
  }

  async releaseAll() {
    const [current, next] = [this.current, this.#next];
    this.current = this.#next = null;
    await Promise.all([current && this.#release(current), next?.then((claim) => claim && this.#release(claim))]);
  }
}
