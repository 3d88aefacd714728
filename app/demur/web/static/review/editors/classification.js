// The answer is one of the classes.

import { NUMBER_KEYS } from "../choices.js";
import { showSimilar } from "../similar.js";
import { byId, opinionRows, shortList } from "../text.js";
import { Editor } from "./editor.js";

export class Classification extends Editor {
  keys = {
    ...Object.fromEntries(NUMBER_KEYS.map((key) => [key, () => this.choices.chooseByKey(key)])),
    "/": () => byId("find").focus(),
  };

  open(claim, draft, { queue }) {
    Object.assign(this, { claim, queue });
    byId("find").hidden = Boolean(claim.readOnly);
    this.choices.offer(claim.classes);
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
