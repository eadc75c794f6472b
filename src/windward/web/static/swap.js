// Fetches a page and patches it into the current one, so that focus, scroll position and typed text are kept.

// The path of `[api] base_url`, with a slash at its end. This file is two folders below it.
const BASE_PATH = new URL("../..", import.meta.url).pathname;

const keyOf = (node) => node.getAttribute?.("id"); // A form's `id` property may be one of its fields.

/** Patch `old` to match `fresh`. `options.live` keeps the order of rows; `options.reset` also resets unfocused fields. */
export function morph(old, fresh, options = {}) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || (!options.reset && old.isEqualNode(fresh))) return;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && (name !== "open" || !options.live)) old.setAttribute(name, value);
  }
  const { value, checked } = fresh;
  morphChildren(old, fresh, options);
  if (options.reset && old.matches("input, select") && old !== document.activeElement) Object.assign(old, { value, checked });
}

function morphChildren(parent, fresh, options) {
  const oldNodes = [...parent.childNodes];
  const positions = new Map(oldNodes.map((node, at) => [keyOf(node), at]));
  let next = 0;
  const positionOf = (node) => {
    if (keyOf(node)) return positions.get(keyOf(node));
    let at = next;
    while (node.nodeType === Node.ELEMENT_NODE && oldNodes[at] && (oldNodes[at].nodeName !== node.nodeName || keyOf(oldNodes[at]))) at++;
    return at;
  };
  let wanted = [...fresh.childNodes].map((node) => {
    const at = positionOf(node);
    if (oldNodes[at]?.nodeName !== node.nodeName) return node;
    next = Math.max(next, at + 1);
    morph(oldNodes[at], node, options);
    return oldNodes[at];
  });
  const kept = new Set(wanted);
  for (const node of oldNodes) if (!kept.has(node)) node.remove();
  if (options.live && parent.hasAttribute("data-keep-order")) wanted = new Set([...parent.childNodes, ...wanted]);
  let cursor = parent.firstChild;
  for (const node of wanted) {
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

/** Fetch and parse a page. Return it with its address after redirects, or go to the login page. */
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

/** Return the address with the grid's oldest run pinned, so that its columns do not shift. */
export function withPinnedRuns(address) {
  const url = new URL(address, location);
  const pin = new URLSearchParams(document.getElementById("page").dataset.pin);
  if (url.pathname === location.pathname && !url.searchParams.has("until")) {
    for (const [name, value] of pin) url.searchParams.set(name, value);
  }
  return url;
}

/** Return the links to focus if the focused element is removed: in its row, the next row or the previous one. */
function focusFallbacks(element) {
  const row = element.closest("[data-row]");
  return [row, row?.nextElementSibling, row?.previousElementSibling].map((near) => near?.querySelector("[data-open]"));
}

/** Replace the current page's content, and fire the `shown` event. */
export function show(page, options) {
  const focused = document.activeElement;
  const fallbacks = focusFallbacks(focused);
  document.title = page.title;
  morph(document.getElementById("page"), page.getElementById("page"), options);
  if (!focused.isConnected) {
    const target = fallbacks.find((link) => link?.isConnected) ?? document.querySelector("main");
    target.focus({ preventScroll: true });
  }
  const notice = page.querySelector("#notice p");
  if (notice) document.getElementById("notice").replaceChildren(notice);
  document.dispatchEvent(new CustomEvent("shown", { detail: options }));
}
