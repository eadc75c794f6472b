// Keyboard shortcuts. A key clicks the element whose `data-key` matches, so it can only do what the page offers.

const KEYS_BY_CODE = { Slash: "/", BracketLeft: "[", BracketRight: "]" };
const SELECTIONS = "#block, #chosen";
const FAILURES = ".view tbody a.s-failed, .box.s-failed, a.status.failed, a.status.broken, .dates .s-failed";

/** Return the key that was pressed. In a Korean input mode `event.key` is Hangul, so use the physical key. */
export function keyOf(event) {
  if (/^[ -~]$/.test(event.key)) return event.key.toLowerCase();
  if (event.code === "Slash" && event.shiftKey) return "?";
  return KEYS_BY_CODE[event.code] ?? event.code.match(/^(?:Key|Digit)(.)$/)?.[1].toLowerCase() ?? event.key;
}

export const shortcutsEnabled = () => document.documentElement.dataset.keys !== "off";

const isOffered = (target) => target.closest(SELECTIONS)?.checkVisibility() ?? true;

/** Return the element for a key. Prefer the selection's, then the focused row's, the panel's and the page's. */
function targetOf(key) {
  const all = [...document.querySelectorAll(`[data-key="${CSS.escape(key)}"]`)].filter(isOffered);
  const row = document.activeElement.closest("[data-row]");
  return (
    all.find((element) => element.closest(SELECTIONS)) ??
    all.find((element) => row?.contains(element)) ??
    all.find((element) => element.closest("#panel")) ??
    all.find((element) => !element.closest("[data-row]"))
  );
}

function focusRow(step) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = rows.indexOf(document.activeElement.closest("[data-row]"));
  rows[at < 0 ? 0 : at + step]?.querySelector("[data-open]")?.focus();
}

function focusNextFailure() {
  const all = [...document.querySelectorAll(FAILURES)];
  const follows = (element) => document.activeElement.compareDocumentPosition(element) & Node.DOCUMENT_POSITION_FOLLOWING;
  (all.find(follows) ?? all[0])?.focus();
}

function onEscape(isTyping) {
  const menu = document.querySelector(".menu[open]");
  if (menu) {
    menu.open = false;
    menu.querySelector("summary").focus();
  } else if (isTyping) document.activeElement.blur();
  else targetOf("Escape")?.click();
}

addEventListener("keydown", (event) => {
  const key = keyOf(event);
  const isTyping = event.target.matches("textarea, select, input:not([type=checkbox], [type=radio])");
  if ((event.ctrlKey || event.metaKey) && key === "k" && document.getElementById("search-box")) {
    event.preventDefault();
    return document.getElementById("search-box").click();
  }
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (key === "Escape") return onEscape(isTyping);
  if (isTyping || key.length > 1 || !shortcutsEnabled()) return;
  const target = targetOf(key);
  if (key === "j" || key === "k") focusRow(key === "j" ? 1 : -1);
  else if (key === "n") focusNextFailure();
  else if (!target) return;
  else if (target.matches("input")) target.select();
  else target.click();
  if (target?.matches("input")) target.focus();
  event.preventDefault();
});
