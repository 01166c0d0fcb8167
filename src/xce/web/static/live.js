// Keeps the page current: fetches it again, and changes only what differs, so that focus and scrolling stay.

const EVERY = 2; // seconds
const REST = 8; // times as long as an answer took, so that open pages never keep a large cluster busy
const main = document.querySelector("main");
const indicator = document.querySelector("#live");
const due = new WeakMap(); // for the page and each part: when to fetch it, and from where it was fetched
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
      // Moving a node would take its focus, so what stands before it goes instead.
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

function indicate(word) {
  indicator.textContent = isPaused ? "Paused" : word;
  indicator.className = indicator.textContent.toLowerCase();
}

async function refresh(region, address) {
  const turn = { address, time: Infinity };
  const began = performance.now();
  let every = Number(region.dataset.every ?? EVERY) || Infinity;
  due.set(region, turn);
  try {
    const response = await fetch(address);
    const text = await response.text();
    if (!response.headers.get("content-type")?.startsWith("text/html")) throw new Error(text);
    if (due.get(region) === turn) show(region, text);
    if (response.status >= 500) throw new Error(response.statusText);
    indicate("Live");
  } catch {
    indicate("Offline");
    every = EVERY;
  }
  const now = performance.now();
  turn.time = now + Math.max(every * 1000, REST * (now - began));
  update();
}

function update() {
  const selection = getSelection();
  for (const region of [main, ...main.querySelectorAll("[data-part]")]) {
    if (region.closest("details:not([open])")) continue;
    const address = region.dataset.part ?? location.pathname + location.search;
    const last = due.get(region);
    const isBusy = isPaused || document.hidden || (!selection.isCollapsed && selection.containsNode(region, true));
    if (last?.address !== address || (!isBusy && performance.now() >= last.time)) refresh(region, address);
  }
}

function applyFilters(form) {
  const filters = [...new FormData(form)].filter(([, value]) => value);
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
    indicate("Live");
  } else if (target.dataset.copy) {
    await navigator.clipboard.writeText(target.dataset.copy);
    target.textContent = "Copied";
  } else if (!target.closest("a") && getSelection().isCollapsed) {
    target.closest("tbody tr")?.querySelector("a")?.click();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=radio]), select")) return;
  const rows = [...main.querySelectorAll("tbody td:first-child a")];
  const step = { j: 1, k: -1 }[event.key];
  const search = event.key === "/" && main.querySelector("[type=search]");
  const target = step ? rows[rows.indexOf(document.activeElement) + step] : search;
  if (target) {
    event.preventDefault();
    target.focus();
  }
});

due.set(main, { address: location.pathname + location.search, time: performance.now() + EVERY * 1000 });
document.addEventListener("toggle", update, true);
setInterval(update, 250);
update();
