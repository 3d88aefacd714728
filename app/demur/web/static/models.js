// The slider for the error target, and the progress of a retraining. The page works without both.

const POLL_MILLISECONDS = 1000;

document.documentElement.classList.add("scripted");

function connectSlider(form) {
  const slider = form.querySelector("[type=range]");
  const choice = form.querySelector("select");
  const show = () => {
    choice.selectedIndex = slider.valueAsNumber;
    const option = choice.selectedOptions[0];
    document.getElementById("target-error").textContent = option.dataset.error;
    document.getElementById("target-referred").textContent = option.dataset.referred;
    slider.setAttribute("aria-valuetext", option.text);
    form.querySelector("button").disabled = "current" in option.dataset;
  };
  slider.value = choice.selectedIndex;
  slider.addEventListener("input", show);
  show();
}

async function followJob() {
  while (document.getElementById("job").dataset.state === "running") {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    const reply = await fetch(`${location.pathname}/job`).catch(() => null);
    if (reply?.status === 401) break;
    // The service may be restarting, and the job goes on meanwhile.
    const text = reply?.ok ? await reply.text().catch(() => "") : "";
    const job = new DOMParser().parseFromString(text, "text/html").getElementById("job");
    // Replacing it needlessly would undo the reader's scrolling and selection.
    if (job && job.textContent !== document.getElementById("job").textContent) {
      document.getElementById("job").replaceWith(job);
    }
  }
  // Not a reload, which would send a refused form again.
  location.replace(location.pathname + location.search);
}

// A second press on a slow network would only be told that the first has changed the model.
let sent = false;
addEventListener("pageshow", () => (sent = false));
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (sent) event.preventDefault();
  sent = true;
  setTimeout(() => (sent = false), 10_000);
});

const target = document.querySelector("form.target");
if (target) connectSlider(target);
if (document.getElementById("job").dataset.state === "running") followJob();
