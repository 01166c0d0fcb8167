// Keeps the page current: fetches it again, and changes only what differs, so that focus and scrolling stay.

const EVERY = 2; // seconds
const REST = 8; // times as long as an answer took, so that open pages never keep a large cluster busy
const LONGEST_REST = 30; // seconds
const GRACE = 6; // seconds by which an update may be late before the page says so
const TIMEOUT = 20; // seconds, after which a request is given up and made again
const main = document.querySelector("main");
const indicator = document.querySelector("#live");
const warning = document.querySelector("#stale");
// For the page and each part: its `address`, the `time` of its next fetch, how long the last `took`, whether that
// `hasFailed`, and when what it shows was asked for (`asOf`, by the wall clock, which also runs while a laptop sleeps).
const due = new WeakMap();
let isPaused = false;

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches("form")) return; // it holds what the user is typing
  for (const { name } of [...old.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (!old.dataset.part) patchChildren(old, fresh);
}

function patchChildren(parent, fresh) {
  const named = new Map([...parent.children].filter((child) => child.id).map((child) => [child.id, child]));
  let next = parent.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? named.get(child.id) : !next?.id && next?.nodeName === child.nodeName && next;
    named.delete(child.id);
    if (match && match.parentNode === parent) {
      // Moving a node would take its focus, so the nodes before it are removed instead.
      while (next !== match) next = removed(next);
      next = match.nextSibling;
      patch(match, child);
    } else {
      parent.insertBefore(child, next);
    }
  }
  while (next) next = removed(next);
}

function removed(node) {
  const following = node.nextSibling;
  node.remove();
  return following;
}

function show(region, text) {
  const page = new DOMParser().parseFromString(text, "text/html");
  const scrolledBack = [...region.querySelectorAll("[data-follow]")].filter(
    (log) => log.scrollHeight - log.scrollTop - log.clientHeight > 8,
  );
  if (region === main) document.title = page.title;
  patchChildren(region, region === main ? page.querySelector("main") : page.body);
  if (region === main) return;
  for (const log of region.querySelectorAll("[data-follow]")) {
    if (!scrolledBack.includes(log)) log.scrollTop = log.scrollHeight;
  }
}

function interval(region) {
  return Number(region.dataset.every ?? EVERY) || Infinity;
}

// The indicator depends only on the age of the content, so it is right whatever delays an update.
function indicate(regions) {
  const late = regions.filter((region) => Date.now() - due.get(region).asOf > (interval(region) + GRACE) * 1000);
  const isOffline = regions.some((region) => due.get(region).hasFailed);
  const word = isPaused ? "Paused" : isOffline ? "Offline" : late.length ? "Stale" : "Live";
  const asOf = new Date(Math.min(...late.map((region) => due.get(region).asOf)));
  const text = late.length && !isPaused ? `Out of date: last updated ${asOf.toLocaleString()}.` : "";
  if (indicator.textContent !== word) indicator.textContent = word;
  if (warning.textContent !== text) warning.textContent = text;
  indicator.className = word.toLowerCase();
  warning.hidden = !text;
}

async function refresh(region, address) {
  const [askedAt, began] = [Date.now(), performance.now()];
  const turn = { asOf: askedAt, took: 0, ...due.get(region), address, time: Infinity };
  let every = interval(region);
  due.set(region, turn);
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout((region.dataset.timeout ?? TIMEOUT) * 1000) });
    const text = await response.text();
    if (!response.headers.get("content-type")?.startsWith("text/html")) throw new Error(text);
    if (due.get(region) === turn) show(region, text);
    Object.assign(turn, { asOf: askedAt, hasFailed: response.status >= 500 });
    if (!response.ok) every = Math.min(every, LONGEST_REST); // an error may be temporary
  } catch {
    turn.hasFailed = true;
  }
  // Poll less often only after two slow answers in a row: a single one is a passing stall.
  const took = turn.hasFailed ? 0 : performance.now() - began;
  const rest = Math.min(REST * Math.min(took, turn.took), LONGEST_REST * 1000);
  turn.took = took;
  turn.time = performance.now() + (turn.hasFailed ? EVERY * 1000 : Math.max(every * 1000, rest));
  update();
}

function update() {
  const selection = getSelection();
  const regions = [main, ...main.querySelectorAll("[data-part]")].filter((each) => !each.closest("details:not([open])"));
  for (const region of regions) {
    const address = region.dataset.part ?? location.pathname + location.search;
    const last = due.get(region);
    const isBusy = isPaused || document.hidden || (!selection.isCollapsed && selection.containsNode(region, true));
    if (last?.address !== address || (!isBusy && performance.now() >= last.time)) refresh(region, address);
  }
  indicate(regions);
}

export function refreshAll() {
  for (const region of [main, ...main.querySelectorAll("[data-part]")]) {
    if (due.has(region)) due.get(region).address = null;
  }
  update();
}

function applyFilters(form) {
  const filters = [...new FormData(form)].filter(([name, value]) => value && form.querySelector(`[name=${name}]`).offsetParent);
  history.replaceState(null, "", location.pathname + (filters.length ? `?${new URLSearchParams(filters)}` : ""));
  update();
}

let typing;
document.addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(applyFilters, target.matches("[type=radio], select") ? 0 : 200, target.form);
});

document.addEventListener("submit", (event) => {
  event.preventDefault();
  applyFilters(event.target);
});

document.addEventListener("click", async ({ target }) => {
  if (target === indicator) {
    isPaused = !isPaused;
    update();
  } else if (target.dataset.copy) {
    await navigator.clipboard.writeText(target.dataset.copy);
    target.textContent = "Copied";
  } else if (!target.closest("a") && getSelection().isCollapsed) {
    target.closest("tbody tr")?.querySelector("a")?.click();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input:not([type=radio]), select, dialog")) return;
  const rows = [...main.querySelectorAll("tbody td:first-child a")];
  const step = { j: 1, k: -1 }[event.key];
  const search = event.key === "/" && main.querySelector("[type=search]");
  const target = step ? rows[rows.indexOf(document.activeElement) + step] : search;
  if (target) {
    event.preventDefault();
    target.focus();
  }
});

due.set(main, {
  address: location.pathname + location.search,
  time: performance.now() + EVERY * 1000,
  asOf: Date.now(),
  hasFailed: Boolean(main.querySelector("[data-offline]")),
});
document.addEventListener("toggle", update, true);
setInterval(update, 250);
update();
