for (const section of document.querySelectorAll(".trade-off")) {
  const risk = JSON.parse(section.dataset.risk);
  const show = (name, text) => { section.querySelector(`[data-shows=${name}]`).value = text; };
  section.querySelector("input").addEventListener("input", ({ target }) => {
    const accepted = target.valueAsNumber;
    show("accepted", `${accepted}%`);
    show("error", `${(100 * risk[accepted - 1]).toFixed(2)}%`);
    show("referred", 10 * (100 - accepted));
  });
}
