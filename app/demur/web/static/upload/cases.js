// <case-state>: says what has become of a card's case, whenever the card is put in the page.

import { answerName } from "../review/text.js";

class CaseState extends HTMLElement {
  async connectedCallback() {
    // Without a reply, the server's words stay, which are true at any time.
    const reply = await fetch(this.dataset.url).then((response) => response.json()).catch(() => ({}));
    if (reply.code === "unknown_case") this.textContent = "Its case has been deleted. Choose the file again to queue it again.";
    else if (reply.verdict) this.firstChild.data = `The verdict of ${reply.verdict.reviewer} is: ${answerName(reply.verdict)}. `;
    else if (reply.state) this.firstChild.data = "It is in the review queue. ";
  }
}

customElements.define("case-state", CaseState);
