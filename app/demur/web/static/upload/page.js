// The upload page: taking images in, choosing a policy, and what each button does.

import "./cases.js";
import { keep, restore } from "./keeping.js";
import { Results, unassessed } from "./results.js";
import { Sender } from "./sender.js";

const byId = (id) => document.getElementById(id);
const form = byId("upload");
const { file: picker, policy, visit } = form.elements;
const { caller, model } = form.dataset;
const kept = restore(caller);
// The policy that was chosen in this tab for each model, with "" for its default.
const policies = new Map(kept?.policies);

document.documentElement.classList.add("scripted");

const results = new Results();
const sender = new Sender({
  form,
  onOutcome(waiting, outcome) {
    results.replace(waiting, { ...outcome, source: waiting.source });
    if (outcome.signedOut) byId("signed-out").hidden = false;
    if (!results.hasUnsent()) showDefault();
    // Until a card is there, the page may be too short to scroll this far.
    if (document.activeElement === byId("results-title") && waiting === firstAdded) showResults();
  },
});
let firstAdded = null;

function showResults() {
  byId("results-title").focus({ preventScroll: true });
  byId("results").scrollIntoView();
}

const waitingFor = (job) => ({ ...unassessed("waiting", job.name, ""), job, source: job.source });

function assess(items) {
  if (!items.length || form.inert) return;
  const tags = [...form.querySelectorAll("[name=tag]")].map((field) => field.value);
  const entries = items.map((item) => waitingFor({ ...item, policy: policy.value, tags, visit: visit.value, heatmap: form.elements.heatmap.checked }));
  firstAdded = entries[0];
  results.add(entries);
  showResults();
  sender.send(entries);
}

const jobFor = (file) => ({ name: file.name, field: "file", value: file, source: `${file.size} ${file.lastModified} ${file.name}` });
const assessFiles = (files) => assess([...files].map(jobFor));

function retry() {
  byId("signed-out").hidden = true;
  const pairs = results.entries.filter(({ kind, job }) => kind === "failed" && job).map((old) => [old, waitingFor(old.job)]);
  for (const [old, waiting] of pairs) results.replace(old, waiting);
  byId("results-title").focus({ preventScroll: true });
  sender.send(pairs.map(([, waiting]) => waiting));
}

// The address names the model and the policy, so that Back and a reload keep them.
function showPolicy() {
  for (const promise of byId("promises").children) promise.hidden = promise.dataset.policy !== policy.value;
  policies.set(model, policy.value);
  history.replaceState(null, "", `?${new URLSearchParams({ model, policy: policy.value })}`);
}

// The default may have changed since the page was drawn. A failure here shows in the next upload.
async function showDefault() {
  const html = await fetch(form.action).then((reply) => reply.text()).catch(() => "");
  const now = new DOMParser().parseFromString(html, "text/html").getElementById("upload");
  if (now?.dataset.model === model) byId("promises").firstElementChild.replaceChildren(...now.querySelector("#promises p").childNodes);
}

// What the address leaves open is as it was last chosen in this tab. Returns the query for that, if this page differs.
function lastChoice() {
  const asked = new URLSearchParams(location.search);
  const wanted = { model: asked.get("model") ?? kept?.model ?? model };
  wanted.policy = asked.get("policy") ?? policies.get(wanted.model) ?? "";
  const differs = (!asked.has("model") && wanted.model !== model) || (!asked.has("policy") && wanted.policy);
  return differs && `?${new URLSearchParams(wanted)}`;
}

policy.addEventListener("change", () => {
  showPolicy();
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
const save = () => !keeping || keep({ owner: caller, visit: visit.value, model, policies: [...policies], ...results.toKeep() });
addEventListener("beforeunload", (event) => {
  if (!save() || results.hasUnsent()) event.preventDefault();
});
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", () => (document.hidden ? save() : showDefault()));
// A page that comes back from the browser's cache may have older results than those kept since.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  keeping = false;
  location.reload();
});

if (kept) visit.value = kept.visit;
results.start(kept);
const elsewhere = lastChoice();
if (elsewhere) {
  // Until the other page comes, nothing may be sent under this one's model and policy.
  form.inert = true;
  location.replace(elsewhere);
} else showPolicy();
