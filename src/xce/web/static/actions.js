// Asks for confirmation of a button's action, and sends its id. The command is only shown.

import { refreshAll } from "./live.js";

const TIMEOUT = 60; // seconds
const SHOWN = 8; // seconds for which the result stays
const dialog = document.querySelector("#confirm");
const problem = dialog.querySelector("[role=alert]");
const proceed = document.querySelector("#proceed");
const cancel = document.querySelector("#cancel");
const done = document.querySelector("#done");
let address; // copied from the button, which an update of the page may give another action
let hiding;

function ask(button) {
  address = button.dataset.action;
  dialog.querySelector("#question").textContent = button.dataset.question;
  dialog.querySelector("code").textContent = button.dataset.command;
  Object.assign(proceed, { textContent: button.textContent, className: button.className, disabled: false });
  cancel.textContent = "Cancel";
  problem.hidden = done.hidden = true;
  dialog.showModal();
}

async function send() {
  proceed.disabled = cancel.disabled = true;
  let [text, hasWorked] = ["The dashboard did not answer. The action may or may not have taken effect.", false];
  try {
    // Under the page's own referrer policy, a browser may withhold the Origin header, which the server requires.
    const options = { method: "POST", referrerPolicy: "same-origin", signal: AbortSignal.timeout(TIMEOUT * 1000) };
    const response = await fetch(address, options);
    [text, hasWorked] = [await response.text(), response.ok];
  } catch {}
  Object.assign(cancel, { textContent: "Close", disabled: false });
  Object.assign(hasWorked ? done : problem, { textContent: text, hidden: false });
  if (hasWorked) dialog.close();
  else if (!dialog.open) dialog.showModal();
  clearTimeout(hiding);
  hiding = setTimeout(() => (done.hidden = true), SHOWN * 1000);
  refreshAll();
}

// The second click of a double click may land on the dialog's button, and confirms nothing.
proceed.addEventListener("click", ({ detail }) => detail < 2 && send());
cancel.addEventListener("click", () => dialog.close());
dialog.addEventListener("cancel", (event) => cancel.disabled && event.preventDefault());
document.addEventListener("click", ({ target }) => target.dataset.action && !cancel.disabled && ask(target));
