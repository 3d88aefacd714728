// The upload page: taking images in, choosing a policy, and what each button does.

import { keep, restore } from "./keeping.js";
import "./masks.js";
import { Results, unassessed } from "./results.js";
import { Sender } from "./sender.js";

const byId = (id) => document.getElementById(id);
const form = byId("upload");
const { file: picker, policy, visit } = form.elements;

document.documentElement.classList.add("scripted");

const results = new Results();
const sender = new Sender({
  form,
  onOutcome(waiting, outcome) {
    results.replace(waiting, outcome);
    if (outcome.signedOut) byId("signed-out").hidden = false;
    // Until a card is there, the page may be too short to scroll this far.
    if (document.activeElement === byId("results-title") && waiting === firstAdded) showResults();
  },
});
let firstAdded = null;

function showResults() {
  byId("results-title").focus({ preventScroll: true });
  byId("results").scrollIntoView();
}

const waitingFor = (job) => ({ ...unassessed("waiting", job.name, ""), job });

function assess(items) {
  if (!items.length) return;
  const entries = items.map((item) => waitingFor({ ...item, policy: policy.value, visit: visit.value }));
  firstAdded = entries[0];
  results.add(entries);
  showResults();
  sender.send(entries);
}

const assessFiles = (files) => assess([...files].map((value) => ({ name: value.name, field: "file", value })));

function retry() {
  byId("signed-out").hidden = true;
  const pairs = results.entries.filter(({ kind, job }) => kind === "failed" && job).map((old) => [old, waitingFor(old.job)]);
  for (const [old, waiting] of pairs) results.replace(old, waiting);
  byId("results-title").focus({ preventScroll: true });
  sender.send(pairs.map(([, waiting]) => waiting));
}

// The address names the policy, so that Back, a reload and another model all keep it.
function showPolicy() {
  for (const promise of byId("promises").children) promise.hidden = promise.dataset.policy !== policy.value;
  const withPolicy = (address) => {
    const url = new URL(address);
    url.searchParams.set("policy", policy.value);
    // Another model has a default of its own.
    if (policy.value === policy.dataset.default) url.searchParams.delete("policy");
    return url;
  };
  for (const link of form.querySelectorAll(".other-models a")) link.href = withPolicy(link.href);
  return withPolicy(location.href);
}

policy.addEventListener("change", () => {
  history.replaceState(null, "", showPolicy());
  byId("no-such-policy")?.remove();
});

picker.addEventListener("change", () => {
  assessFiles(picker.files);
  picker.value = "";
});

form.addEventListener("submit", (event) => event.preventDefault());
for (const button of form.querySelectorAll("[name=sample]")) {
  // The first click of a double one has scrolled the page already.
  button.addEventListener("click", ({ detail }) => detail < 2 && assess([{ name: button.dataset.title, field: "sample", value: button.value }]));
}

document.addEventListener("paste", (event) => assessFiles(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") assessFiles(event.dataTransfer.files);
  });
}

byId("retry").addEventListener("click", retry);
byId("clear").addEventListener("click", () => {
  results.clear();
  visit.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
  picker.focus();
});

// Leaving would abandon the files that are still to be sent, so a link then opens beside this page.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([href^='#'], [download], [target])");
  if (!link || !results.hasUnsent() || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  open(link.href, "_blank", "noopener");
});

let keeping = true;
const save = () => !keeping || keep({ owner: form.dataset.caller, visit: visit.value, ...results.toKeep() });
addEventListener("beforeunload", (event) => {
  if (!save() || results.hasUnsent()) event.preventDefault();
});
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", () => document.hidden && save());
// A page that comes back from the browser's cache may have older results than those kept since.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  keeping = false;
  location.reload();
});

const kept = restore(form.dataset.caller);
if (kept) visit.value = kept.visit;
results.start(kept);
showPolicy();
