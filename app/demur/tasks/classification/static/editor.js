// The answer is one of the classes.

import { NUMBER_KEYS } from "../../review/choices.js";
import { ClassList, probabilityRows } from "../../review/class_list.js";
import { Editor, registerEditor } from "../../review/editor.js";
import { byId, element } from "../../review/text.js";
import { showSimilar } from "./similar.js";

const MOST_LISTED = 12;

function shortList(labels) {
  const more = labels.length > MOST_LISTED ? ` and ${labels.length - MOST_LISTED} more` : "";
  const caution = Object.assign(element("span", "The true class may not be on it."), { className: "quiet" });
  return ["Short list: ", element("strong", labels.slice(0, MOST_LISTED).join(", ")), `${more}. `, caution];
}

function opinionRows(probabilities) {
  const known = Object.entries(probabilities).filter(([, value]) => value !== null);
  return probabilityRows(known.sort(([, a], [, b]) => b - a).slice(0, 3));
}

class Classification extends Editor {
  #list = new ClassList({ choices: this.choices, list: byId("labels"), find: byId("find") });
  keys = {
    ...Object.fromEntries(NUMBER_KEYS.map((key) => [key, () => this.#list.chooseByKey(key)])),
    "/": () => byId("find").focus(),
  };
  fieldKeys = { ArrowDown: () => this.#list.move(1), ArrowUp: () => this.#list.move(-1) };

  open(claim, draft, { queue }) {
    Object.assign(this, { claim, queue });
    byId("find").hidden = Boolean(claim.readOnly);
    this.#list.offer(claim.classes);
  }

  close() {
    this.#list.offer([]);
  }

  firstField() {
    return this.claim.classes.length > NUMBER_KEYS.length ? byId("find") : null;
  }

  showOpinion({ probabilities, prediction_set: set }) {
    byId("short-list").replaceChildren(...shortList(set ?? []));
    byId("short-list").hidden = !set;
    showSimilar(this.queue, this.claim.case.id);
    return opinionRows(probabilities);
  }
}

registerEditor("classification", Classification);
