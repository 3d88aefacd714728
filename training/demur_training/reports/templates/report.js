for (const section of document.querySelectorAll(".trade-off")) {
  const steps = JSON.parse(section.dataset.steps);
  section.querySelector("input").addEventListener("input", ({ target }) => {
    const figures = steps[target.valueAsNumber];
    section.querySelectorAll("output").forEach((output, index) => (output.value = figures[index]));
  });
}
