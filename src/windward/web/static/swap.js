// Fetches pages and works them into the one on show, so that focus, scroll and typed text stay as they are.

// The path of `[api] base_url`, with a slash at its end. This file is two folders below it.
const BASE_PATH = new URL("../..", import.meta.url).pathname;

const keyOf = (node) => node.getAttribute?.("id"); // A form's `id` property may be one of its fields.

/** Make `old` like `fresh`. `how.live` keeps the order of rows; `how.reset` also sets the fields not being typed in. */
export function morph(old, fresh, how = {}) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || (!how.reset && old.isEqualNode(fresh))) return;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && (name !== "open" || !how.live)) old.setAttribute(name, value);
  }
  const { value, checked } = fresh;
  morphChildren(old, fresh, how);
  if (how.reset && old.matches("input, select") && old !== document.activeElement) Object.assign(old, { value, checked });
}

function morphChildren(parent, fresh, how) {
  const had = [...parent.childNodes];
  const places = new Map(had.map((node, at) => [keyOf(node), at]));
  let next = 0;
  const placeOf = (node) => {
    if (keyOf(node)) return places.get(keyOf(node));
    let at = next;
    while (node.nodeType === Node.ELEMENT_NODE && had[at] && (had[at].nodeName !== node.nodeName || keyOf(had[at]))) at++;
    return at;
  };
  let wanted = [...fresh.childNodes].map((node) => {
    const at = placeOf(node);
    if (had[at]?.nodeName !== node.nodeName) return node;
    next = Math.max(next, at + 1);
    morph(had[at], node, how);
    return had[at];
  });
  const kept = new Set(wanted);
  for (const node of had) if (!kept.has(node)) node.remove();
  if (how.live && parent.hasAttribute("data-keep-order")) wanted = new Set([...parent.childNodes, ...wanted]);
  let cursor = parent.firstChild;
  for (const node of wanted) {
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

/** The page at an address, and where it turned out to be. */
export async function fetchPage(address, options) {
  const response = await fetch(address, options);
  const url = new URL(response.url);
  if (url.pathname === `${BASE_PATH}login`) {
    const here = `/${location.pathname.slice(BASE_PATH.length)}${location.search}`;
    location.assign(`${BASE_PATH}login?next=${encodeURIComponent(here)}`);
    throw new DOMException("The login has ended.", "AbortError");
  }
  url.searchParams.delete("since");
  return { url, page: new DOMParser().parseFromString(await response.text(), "text/html") };
}

/** The same address, asking for the runs that are on show, so that columns do not slide. */
export function pinned(address) {
  const url = new URL(address, location);
  const pin = new URLSearchParams(document.getElementById("page").dataset.pin);
  if (url.pathname === location.pathname && !url.searchParams.has("until")) {
    for (const [name, value] of pin) url.searchParams.set(name, value);
  }
  return url;
}

/** Where the focus goes if the element that has it is removed: to the next row, the row before, or the content. */
function focusFallbacks(element) {
  const row = element.closest("[data-row]");
  return [row, row?.nextElementSibling, row?.previousElementSibling].map((near) => near?.querySelector("[data-open]"));
}

export function show(page, how) {
  const focused = document.activeElement;
  const fallbacks = focusFallbacks(focused);
  document.title = page.title;
  morph(document.getElementById("page"), page.getElementById("page"), how);
  if (!focused.isConnected) {
    const target = fallbacks.find((link) => link?.isConnected) ?? document.querySelector("main");
    target.focus({ preventScroll: true });
  }
  const notice = page.querySelector("#notice p");
  if (notice) document.getElementById("notice").replaceChildren(notice);
  document.dispatchEvent(new CustomEvent("shown", { detail: how }));
}
