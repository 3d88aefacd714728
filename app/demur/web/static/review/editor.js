// What the review page asks of each task. Its controls are in its `editor.html`.

// By the task's name. Each task's script runs before the page's, and registers its class.
export const EDITORS = new Map();
export const registerEditor = (task, editorClass) => EDITORS.set(task, editorClass);

export class Editor {
  // Further keys, by `event.key`, "Shift+" and a key, or "Ctrl+" and a letter.
  keys = {};
  // Keys that act while the focus is in one of its text fields. Each is passed the key's usual action.
  fieldKeys = {};

  // Takes the page's `choices` and `viewer`.
  constructor(parts) {
    Object.assign(this, parts);
  }

  // Show a case. `page` has the `queue`, and the page's `runAction` and `reveal`. No answer can be
  // chosen until this resolves; it rejects with a Refusal if none may be.
  open(claim, draft, page) {}

  // An answer can be chosen from now on.
  ready() {}

  close() {}

  // The field that typing should go to at first, if any.
  firstField() {}

  // What must be kept, besides the chosen answer and the note, if the case is left unsaved.
  draft() {
    return {};
  }

  // The draft that brings back a verdict that was undone.
  draftOf(verdict) {
    return {};
  }

  // Whether closing the tab would lose enough work for the browser to ask first.
  hasUnsavedWork() {
    return false;
  }

  // The fields of the verdict for an answer with the outcome "label".
  verdict(answer) {
    return answer;
  }

  // The words on the Save button for such an answer, if not the usual ones.
  saveText() {}

  // Show the model's opinion, and return the rows of its table.
  showOpinion(opinion) {}
}
