// The keyboard: which key does what, in a text field and outside one.

import { byId } from "./text.js";

const PAN_PIXELS = 80;

// `run` takes the id of a button, and does what that button does. `editor` gives that of the case shown.
export function listenForKeys({ choices, viewer, editor, run }) {
  const focusImage = () => byId("stage").focus({ preventScroll: true });
  const inField = { Enter: () => run("save"), Escape: focusImage };
  const elsewhere = {
    Enter: () => run("save"),
    n: () => choices.choose({ outcome: "none_of_these" }),
    u: () => choices.choose({ outcome: "unusable" }),
    s: () => run("skip"),
    z: () => run("undo"),
    m: () => run("reveal"),
    h: () => run("heatmap"),
    c: () => run("correct"),
    w: () => byId("window-slider").focus(),
    l: () => byId("level-slider").focus(),
    t: () => byId("note").focus(),
    "+": () => viewer.zoomBy(1.5),
    "=": () => viewer.zoomBy(1.5),
    "-": () => viewer.zoomBy(1 / 1.5),
    f: () => viewer.fit(),
    ArrowLeft: () => viewer.panBy(PAN_PIXELS, 0),
    ArrowRight: () => viewer.panBy(-PAN_PIXELS, 0),
    ArrowUp: () => viewer.panBy(0, PAN_PIXELS),
    ArrowDown: () => viewer.panBy(0, -PAN_PIXELS),
  };

  function actionFor(event, key) {
    const { target } = event;
    // Digits and arrows set the window there, and Enter must not save a verdict.
    if (target.matches("#levels input") && (target.matches(".field") || key.length > 1)) {
      return ["Enter", "Escape"].includes(key) ? focusImage : null;
    }
    // In a field that holds text, Ctrl+Z is the browser's own undo of the typing.
    const own = editor()?.keys ?? {};
    if (event.ctrlKey || event.metaKey) {
      if (target.matches(".field") && target.value) return null;
      const letter = key === "z" && event.shiftKey ? "y" : key;
      return own[`Ctrl+${letter}`] ?? (letter === "z" ? elsewhere.z : null);
    }
    // Space presses the control that has the focus, and the arrows move a slider.
    if (key === " " ? target.matches("summary, button, input") : key.startsWith("Arrow") && target.matches("[type=range]")) return null;
    // Enter presses the control that has the focus, unless that is an answer already chosen.
    if (key === "Enter" && target.matches('a, summary, button:not([aria-pressed="true"]), .picks-tool button')) return null;
    if (target.id === "note") return inField[key];
    if (target.matches(".answer .field")) {
      const ownAction = editor()?.fieldKeys[key];
      return ownAction ? () => ownAction(inField[key]) : inField[key];
    }
    return (event.shiftKey && own[`Shift+${key}`]) || own[key] || elsewhere[key];
  }

  document.addEventListener("keydown", (event) => {
    const { target } = event;
    if (event.altKey || event.isComposing) return;
    if (target.closest("#filter-panel")) {
      if (event.key === "Escape") byId("filter-panel").open = false;
      if (byId("filter-panel").open) return;
    }
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const action = actionFor(event, key);
    if (!action) return;
    event.preventDefault();
    // So that the next Enter saves, whichever button had the focus.
    if (target.matches("a, summary, button, [type=range], [type=checkbox]")) focusImage();
    if (!event.repeat || !["Enter", "s", "z", "h"].includes(key)) action();
  });

  // A button that was clicked with a pointer does not keep the focus, for the same reason.
  byId("review").addEventListener("click", ({ detail, target }) => {
    if (detail && target.closest(":is(#work, .last) :is(a, button, [type=range], [type=checkbox])")) focusImage();
  }, { capture: true });
}
