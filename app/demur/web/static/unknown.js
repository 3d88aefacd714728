// Puts the groups of "none of these" cases in place of the link to them. On a failure the link stays.

const slot = document.querySelector("#unknown");
const response = await fetch(slot.querySelector("a").href).catch(() => null);
if (response?.ok && !response.redirected) {
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  slot.replaceWith(...page.querySelectorAll(".unknown"));
}
