// Follows links and sends forms without a reload, and brings in the modules that a page asks for.

import "./keys.js";
import { hold } from "./live.js";
import { fetchPage, pinned, show } from "./swap.js";

const TYPING_MS = 250;
const dialog = document.getElementById("dialog");
let going, typing;

/** `entry` says what becomes of the history: `pushState`, `replaceState` or null. */
async function go(address, options = {}, entry = "pushState") {
  going?.abort();
  clearTimeout(typing);
  const mine = (going = new AbortController());
  const release = hold();
  document.body.classList.add("busy");
  try {
    const { url, page } = await fetchPage(options.method ? address : pinned(address), { ...options, signal: mine.signal });
    const sheet = page.getElementById("sheet") ?? (options.sheet && page.getElementById("refusal"));
    if (sheet) return (await import("./sheet.js")).open(sheet);
    dialog.close();
    url.hash = new URL(address, location).hash;
    if (entry && url.href !== location.href) history[entry](null, "", url);
    show(page, { reset: true });
    document.getElementById(url.hash.slice(1))?.scrollIntoView({ block: "center" });
  } catch (error) {
    if (error.name !== "AbortError") document.getElementById("page").dataset.health = "lost";
  } finally {
    release();
    if (going === mine) document.body.classList.remove("busy");
  }
}

function send(form, button, entry) {
  const fields = new FormData(form, button);
  const url = new URL(button?.getAttribute("formaction") ?? form.getAttribute("action") ?? location.pathname, location);
  if (form.getAttribute("method") === "post") {
    const body = form.hasAttribute("enctype") ? fields : new URLSearchParams(fields);
    return go(url, { method: "POST", body, sheet: true }, entry);
  }
  url.search = new URLSearchParams([...fields].filter(([, value]) => value));
  return go(url, {}, entry);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  for (const menu of document.querySelectorAll(".menu[open]")) {
    // A dialog gives the focus back to where it was, which cannot be inside a closed menu.
    if (link && menu.contains(link)) menu.querySelector("summary").focus();
    if (link || !menu.contains(event.target)) menu.open = false;
  }
  if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const address = link.getAttribute("href");
  if (link.matches("dialog [data-close]")) dialog.close();
  else if (link.matches("[data-sheet]")) go(address, { sheet: true });
  else if (link.matches("[download], [data-reload]") || address.startsWith("#")) return;
  else if (new URL(address, location).href.split("?")[0] === location.origin + location.pathname) go(address);
  else return;
  event.preventDefault();
});

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.matches("[data-reload], main > .sheet")) return;
  event.preventDefault();
  // A second press while the first is under way would trigger a second run.
  if (form.dataset.sending) return;
  form.dataset.sending = "yes";
  await send(form, event.submitter);
  delete form.dataset.sending;
});

document.addEventListener("input", ({ target }) => {
  if (!target.form?.hasAttribute("data-auto")) return;
  clearTimeout(typing);
  if (target.matches("select")) send(target.form);
  else typing = setTimeout(() => send(target.form, null, "replaceState"), TYPING_MS);
});

addEventListener("popstate", () => go(location.href, {}, null));

const revealed = new WeakSet();

async function adopt(how) {
  const { address } = document.getElementById("page").dataset;
  if (address) history.replaceState(null, "", address + location.hash);
  for (const time of document.querySelectorAll(".about time, .panel time")) {
    if (!time.closest("a, table")) time.tabIndex = 0; // So that its UTC time shows on focus too.
  }
  for (const element of document.querySelectorAll("[data-reveal]")) {
    if (!revealed.has(element)) element.scrollIntoView({ block: "center" });
    revealed.add(element);
  }
  if (document.querySelector("main > .sheet")) import("./sheet.js");
  for (const element of document.querySelectorAll("[data-module]")) {
    const name = element.dataset.module;
    // Once it is here it acts in the same turn as the swap, before anything is painted.
    (modules[name] ??= await import(`./${name}.js`)).adopt(element, how);
  }
}

const modules = {};
document.addEventListener("shown", (event) => adopt(event.detail));
adopt({});
