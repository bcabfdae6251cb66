// Keeps the page up to date. The server renders everything: this fetches the same address again
// and changes only what differs, so that scroll, focus, selection and typing stay as they are.

const TYPING_PAUSE_MS = 150;
// Above the time in which the server reports a stuck shard.
const TIMEOUT_MS = 10_000;
const refreshMs = 1000 * Number(document.body.dataset.refreshSeconds);

let updatedAt = new Date();
let timer = 0;
let running = new AbortController();

/**
 * Makes the children of `old` equal to those of `fresh`. Those with an id are matched by it, and
 * the others by their order. An element with `data-keep` belongs to this script.
 * @param {Element} old
 * @param {Element} fresh
 */
function updateChildren(old, fresh) {
  const idOf = (/** @type {Node} */ node) => (node instanceof Element ? node.id : "");
  const ids = new Set([...fresh.children].map(idOf));
  // Removing these first means that no element has to move, which would cost it the focus.
  for (const child of [...old.children]) {
    if (child.id && !ids.has(child.id)) child.remove();
  }
  let next = old.firstChild;
  for (const wanted of [...fresh.childNodes]) {
    const id = idOf(wanted);
    const isKept = id !== "" && [...old.children].some((child) => child.id === id);
    while (next && !idOf(next) && (isKept || (!id && next.nodeName !== wanted.nodeName))) {
      next = removed(next);
    }
    if (next && next.nodeName === wanted.nodeName && idOf(next) === id) {
      update(next, wanted);
      next = next.nextSibling;
    } else {
      old.insertBefore(wanted, next);
    }
  }
  while (next) next = removed(next);
}

/**
 * Removes a node, and returns the one after it.
 * @param {ChildNode} node
 */
function removed(node) {
  const after = node.nextSibling;
  node.remove();
  return after;
}

/**
 * @param {Node} old
 * @param {Node} fresh
 */
function update(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!old.hasAttribute("data-keep") && !old.isEqualNode(fresh)) {
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    // A field's `value` attribute is only its default, so this leaves what was typed.
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    updateChildren(old, fresh);
  }
}

/** @param {Document} fresh */
function show(fresh) {
  // If the page became shorter, the browser would scroll up.
  document.documentElement.style.minHeight = `${scrollY + document.documentElement.clientHeight}px`;
  const link = document.activeElement?.closest("tbody a");
  const [href, section] = [link?.getAttribute("href"), link?.closest("section")];
  document.title = fresh.title;
  update(document.body, fresh.body);
  // Rows may have changed places, and the focus follows its link.
  if (href && document.activeElement?.getAttribute("href") !== href) {
    const links = [...(section?.querySelectorAll("a") ?? [])];
    links.find((it) => it.getAttribute("href") === href)?.focus({ preventScroll: true });
  }
}

/** @param {string} reason Why the page is stale, or nothing if it is not. */
function markStale(reason) {
  const words = reason && `${reason} This data is stale: it is from ${updatedAt.toLocaleString()}.`;
  const banner = document.getElementById("stale");
  // A screen reader would repeat it at every change.
  if (banner && banner.textContent !== words) banner.textContent = words;
}

/**
 * The page at `address`, or why there is none.
 * @param {string} address
 * @param {RequestInit} options
 * @returns {Promise<Document | string>}
 */
async function load(address, options) {
  // The page's own address may hold the token, which fetch refuses.
  const url = new URL(address, location.origin + location.pathname);
  try {
    const reply = await fetch(url, options);
    const text = await reply.text();
    if (reply.headers.get("Content-Type")?.startsWith("text/plain")) {
      return `The node answers: ${text.trim()}.`;
    }
    const page = new DOMParser().parseFromString(text, "text/html");
    if (!page.getElementById("main")) return `The node does not answer (HTTP ${reply.status}).`;
    const hasRestarted = "starting" in page.body.dataset && !("starting" in document.body.dataset);
    return hasRestarted ? "The node is starting." : page;
  } catch {
    return "The node does not answer.";
  }
}

async function refresh() {
  const { signal } = (running = cancel());
  const either = AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]);
  const page = await load(location.search, { signal: either });
  if (signal.aborted) return;
  if (page instanceof Document) {
    show(page);
    updatedAt = new Date();
  }
  markStale(page instanceof Document ? "" : page);
  if (!(page instanceof Document) || isLive()) refreshIn(refreshMs);
}

/** Drops the refresh that is due or running, and returns the means to drop the next. */
function cancel() {
  clearTimeout(timer);
  running.abort();
  return new AbortController();
}

/** @param {number} ms */
function refreshIn(ms) {
  cancel();
  timer = setTimeout(refresh, ms);
}

function isLive() {
  return !document.hidden && !new URLSearchParams(location.search).has("paused");
}

/** @param {HTMLInputElement} field */
function search(field) {
  const query = new URLSearchParams(location.search);
  query.delete(field.name.replace(/find$/, "page"));
  if (field.value) query.set(field.name, field.value);
  else query.delete(field.name);
  history.replaceState(null, "", `?${query}`);
  refreshIn(TYPING_PAUSE_MS);
}

/** @param {HTMLFormElement} form */
async function askForRecords(form) {
  const answer = document.getElementById("answer");
  if (!answer || answer.ariaBusy === "true") return;
  answer.ariaBusy = "true";
  const body = new URLSearchParams([...new FormData(form)].map(([key, it]) => [key, `${it}`]));
  const page = await load(form.getAttribute("action") ?? "", { method: "POST", body });
  if (page instanceof Document) {
    const found = page.querySelector("#answer") ?? page.querySelector("#notice, #records");
    answer.replaceChildren(...(found?.childNodes ?? []));
  } else {
    answer.replaceChildren(page);
  }
  answer.ariaBusy = "false";
}

document.addEventListener("input", ({ target }) => {
  if (target instanceof HTMLInputElement && target.type === "search") search(target);
});

document.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  if (form instanceof HTMLFormElement && form.method === "post") askForRecords(form);
});

// Paging, sorting and pausing change only the query.
document.addEventListener("click", async (event) => {
  const link = event.target instanceof Element ? event.target.closest("a") : null;
  const [href, paged] = [link?.getAttribute("href"), link?.closest(".pager")?.parentElement];
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (!href || !href.startsWith("?") || !isPlain) return;
  event.preventDefault();
  if (href !== location.search) history.pushState(null, "", href);
  await refresh();
  if (paged && paged.getBoundingClientRect().top < 0) paged.scrollIntoView();
});

addEventListener("popstate", () => {
  const query = new URLSearchParams(location.search);
  for (const field of document.querySelectorAll("input")) {
    if (field.type === "search") field.value = query.get(field.name) ?? "";
  }
  refresh();
});

document.addEventListener("visibilitychange", () => {
  if (isLive()) refresh();
});

if (isLive()) refreshIn(refreshMs);
