// Sends each image on its own, so that results appear as they come. The server draws the cards.

const form = document.querySelector("#upload");
const { file: picker, policy } = form.elements;
const results = document.querySelector("#results");
const status = document.querySelector("#status");
const maxMegabytes = Number(form.dataset.maxMb);

document.documentElement.classList.add("scripted");

function plainCard(kind, badge, message, name) {
  const element = (tag, className, textContent) =>
    Object.assign(document.createElement(tag), { className, textContent });
  const header = element("header", "", "");
  header.append(element("span", "badge", badge), element("h2", "", message), element("span", "file", name));
  const card = element("article", `card ${kind}`, "");
  card.append(header);
  return card;
}

async function assess({ name, field, value }, chosenPolicy) {
  const failure = (message) => plainCard("failed", "Not assessed", message, name);
  if (value.size > maxMegabytes * 1e6) {
    return failure(`The file is larger than the limit of ${maxMegabytes} MB an image.`);
  }
  // The same fields as the form, so that any hidden ones travel too.
  const body = new FormData(form);
  body.delete("file");
  body.set("policy", chosenPolicy);
  body.set(field, value);
  const url = new URL(form.action);
  url.searchParams.set("cards_only", "true");
  try {
    const response = await fetch(url, { method: "POST", body });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const card = page.querySelector(".card");
    if (!card) return failure(`The service answered with status ${response.status}.`);
    card.querySelector(".file").textContent ||= name;
    return card;
  } catch {
    return failure("The file could not be sent. Check that it is a file, and that the service is running.");
  }
}

function summarise() {
  const words = { accepted: "accepted", referred: "referred", failed: "not assessed", waiting: "waiting" };
  status.textContent = Object.entries(words)
    .map(([kind, word]) => [results.querySelectorAll(`.card.${kind}`).length, word])
    .filter(([count]) => count)
    .map((pair) => pair.join(" "))
    .join(", ");
}

async function assessAll(items) {
  const chosenPolicy = policy.value;
  const placeholders = items.map(({ name }) => plainCard("waiting", "Waiting", "", name));
  results.prepend(...placeholders);
  summarise();
  for (const [index, item] of items.entries()) {
    const card = await assess(item, chosenPolicy);
    placeholders[index].replaceWith(card);
    summarise();
    if (index === 0 && card.getBoundingClientRect().top > innerHeight * 0.7) status.scrollIntoView();
  }
}

function assessFiles(files) {
  if (files.length) assessAll([...files].map((value) => ({ name: value.name, field: "file", value })));
}

picker.addEventListener("change", () => {
  assessFiles(picker.files);
  picker.value = "";
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const { name: field, value, textContent: name } = event.submitter;
  if (field === "sample") assessAll([{ name, field, value }]);
});

policy.addEventListener("change", () => {
  document.querySelector("#promise").textContent = policy.selectedOptions[0].dataset.description;
});

document.addEventListener("paste", (event) => assessFiles(event.clipboardData.files));

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    form.classList.toggle("dragging", type === "dragover");
    if (type === "drop") assessFiles(event.dataTransfer.files);
  });
}
