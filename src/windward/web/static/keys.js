// The keyboard. A key presses whatever has it as its `data-key`, so it can do nothing that the page does not offer.

const BY_PLACE = { Slash: "/", BracketLeft: "[", BracketRight: "]" };
const SELECTIONS = "#block, #chosen";
const FAILURES = ".view tbody a.s-failed, .box.s-failed, a.status.failed, a.status.broken, .dates .s-failed";

/** In a Korean input mode the key says ㄱ, and then its place on the keyboard counts. */
export function keyOf(event) {
  if (/^[ -~]$/.test(event.key)) return event.key.toLowerCase();
  if (event.code === "Slash" && event.shiftKey) return "?";
  return BY_PLACE[event.code] ?? event.code.match(/^(?:Key|Digit)(.)$/)?.[1].toLowerCase() ?? event.key;
}

export const lettersAreOn = () => document.documentElement.dataset.keys !== "off";

const isOffered = (target) => target.closest(SELECTIONS)?.checkVisibility() ?? true;

/** That of the selection, else of the row in focus, else of the panel, else of the page. */
function targetOf(key) {
  const all = [...document.querySelectorAll(`[data-key="${CSS.escape(key)}"]`)].filter(isOffered);
  const row = document.activeElement.closest("[data-row]");
  return (
    all.find((each) => each.closest(SELECTIONS)) ??
    all.find((each) => row?.contains(each)) ??
    all.find((each) => each.closest("#panel")) ??
    all.find((each) => !each.closest("[data-row]"))
  );
}

function stepRow(step) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = rows.indexOf(document.activeElement.closest("[data-row]"));
  rows[at < 0 ? 0 : at + step]?.querySelector("[data-open]")?.focus();
}

function nextFailure() {
  const all = [...document.querySelectorAll(FAILURES)];
  const follows = (each) => document.activeElement.compareDocumentPosition(each) & Node.DOCUMENT_POSITION_FOLLOWING;
  (all.find(follows) ?? all[0])?.focus();
}

function escape(isTyping) {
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
  if ((event.ctrlKey || event.metaKey) && key === "k" && document.getElementById("finder")) {
    event.preventDefault();
    return document.getElementById("finder").click();
  }
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (key === "Escape") return escape(isTyping);
  if (isTyping || key.length > 1 || !lettersAreOn()) return;
  const target = targetOf(key);
  if (key === "j" || key === "k") stepRow(key === "j" ? 1 : -1);
  else if (key === "n") nextFailure();
  else if (!target) return;
  else if (target.matches("input")) target.select();
  else target.click();
  if (target?.matches("input")) target.focus();
  event.preventDefault();
});
