// The entry point. Follows links and submits forms without a reload, and loads the modules that a page needs.

import "./keys.js";
import { pauseUpdates } from "./live.js";
import { fetchPage, withPinnedRuns, show } from "./swap.js";

const TYPING_MS = 250;
const dialog = document.getElementById("dialog");
let navigation, typingTimer;

/** Fetch a page and show it, or open its dialog. `entry` is the history method: `pushState`, `replaceState` or null. */
async function navigate(address, options = {}, entry = "pushState") {
  navigation?.abort();
  clearTimeout(typingTimer);
  const controller = (navigation = new AbortController());
  const resumeUpdates = pauseUpdates();
  document.body.classList.add("busy");
  try {
    const { url, page } = await fetchPage(options.method ? address : withPinnedRuns(address), { ...options, signal: controller.signal });
    const content = page.getElementById("dialog-form") ?? (options.inDialog && page.getElementById("error-page"));
    if (content) return (await import("./dialog.js")).open(content);
    dialog.close();
    url.hash = new URL(address, location).hash;
    if (entry && url.href !== location.href) history[entry](null, "", url);
    show(page, { reset: true });
    document.getElementById(url.hash.slice(1))?.scrollIntoView({ block: "center" });
  } catch (error) {
    if (error.name !== "AbortError") document.getElementById("page").dataset.health = "lost";
  } finally {
    resumeUpdates();
    if (navigation === controller) document.body.classList.remove("busy");
  }
}

function submitForm(form, button, entry) {
  const fields = new FormData(form, button);
  const url = new URL(button?.getAttribute("formaction") ?? form.getAttribute("action") ?? location.pathname, location);
  if (form.getAttribute("method") === "post") {
    const body = form.hasAttribute("enctype") ? fields : new URLSearchParams(fields);
    return navigate(url, { method: "POST", body, inDialog: true }, entry);
  }
  url.search = new URLSearchParams([...fields].filter(([, value]) => value));
  return navigate(url, {}, entry);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  for (const menu of document.querySelectorAll(".menu[open]")) {
    // A dialog restores the previous focus when it closes, which fails inside a closed menu.
    if (link && menu.contains(link)) menu.querySelector("summary").focus();
    if (link || !menu.contains(event.target)) menu.open = false;
  }
  if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const address = link.getAttribute("href");
  if (link.matches("dialog [data-close]")) dialog.close();
  else if (link.matches("[data-dialog]")) navigate(address, { inDialog: true });
  else if (link.matches("[download], [data-reload]") || address.startsWith("#")) return;
  else if (new URL(address, location).href.split("?")[0] === location.origin + location.pathname) navigate(address);
  else return;
  event.preventDefault();
});

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.matches("[data-reload], main > .dialog-form")) return;
  event.preventDefault();
  // A second click while the first is being sent would trigger a second run.
  if (form.dataset.sending) return;
  form.dataset.sending = "yes";
  await submitForm(form, event.submitter);
  delete form.dataset.sending;
});

document.addEventListener("input", ({ target }) => {
  if (!target.form?.hasAttribute("data-auto")) return;
  clearTimeout(typingTimer);
  if (target.matches("select")) submitForm(target.form);
  else typingTimer = setTimeout(() => submitForm(target.form, null, "replaceState"), TYPING_MS);
});

addEventListener("popstate", () => navigate(location.href, {}, null));

const revealed = new WeakSet();

async function attach(options) {
  const { address } = document.getElementById("page").dataset;
  if (address) history.replaceState(null, "", address + location.hash);
  for (const time of document.querySelectorAll(".about time, .panel time")) {
    if (!time.closest("a, table")) time.tabIndex = 0; // So that its UTC time shows on focus too.
  }
  for (const element of document.querySelectorAll("[data-reveal]")) {
    if (!revealed.has(element)) element.scrollIntoView({ block: "center" });
    revealed.add(element);
  }
  if (document.querySelector("main > .dialog-form")) import("./dialog.js");
  for (const element of document.querySelectorAll("[data-module]")) {
    const name = element.dataset.module;
    // A cached module runs synchronously after the swap, before the browser paints.
    (modules[name] ??= await import(`./${name}.js`)).attach(element, options);
  }
}

const modules = {};
document.addEventListener("shown", (event) => attach(event.detail));
attach({});
