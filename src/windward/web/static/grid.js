// Keyboard navigation and range selection in the grid, the tree and the calendar. Each table is one tab stop.

import { keyOf, shortcutsEnabled } from "./keys.js";

const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], k: [-1, 0], j: [1, 0] };
// A selection spans from the `anchor` cell to the `head` cell. `pressed` is the cell where a drag began.
let table, tabStop, anchor, head, pressed;

const cellOf = (node) => (table?.contains(node) ? node.closest("td, th") : null);
const positionOf = (cell) => [cell.parentElement.rowIndex, cell.cellIndex];
const between = (number, one, other) => Math.min(one, other) <= number && number <= Math.max(one, other);
const isSelectable = (cell) => cell?.cellIndex > 0 && !cell.matches(".remark, .calendar th");

export function attach(scroller, options) {
  const isNew = table !== scroller.querySelector("table");
  table = scroller.querySelector("table");
  if (!options.live) head = null;
  const current = table.querySelector("[aria-current], .now a");
  const lostFocus = !isNew && document.activeElement === document.body;
  if (!table.contains(tabStop) || (current && !options.live)) tabStop = current ?? [...table.querySelectorAll("thead a")].at(-1) ?? table.querySelector("a");
  if (tabStop) tabStop.tabIndex = 0;
  if (isNew) scroller.scrollLeft = table.matches(".calendar") ? 0 : scroller.scrollWidth;
  if (!options.live) current?.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (!options.live && lostFocus) tabStop?.focus({ preventScroll: true });
  showSelection();
}

function selectedCells() {
  if (!head || !table.contains(anchor) || !table.contains(head)) return [];
  const cells = [...table.querySelectorAll("td, th")].filter(isSelectable);
  if (table.hasAttribute("data-range")) {
    const ends = [cells.indexOf(anchor), cells.indexOf(head)];
    return cells.slice(Math.min(...ends), Math.max(...ends) + 1);
  }
  const [[top, left], [bottom, right]] = [positionOf(anchor), positionOf(head)];
  const wholeRuns = !top || !bottom;
  return cells.filter((cell) => between(cell.cellIndex, left, right) && (wholeRuns || between(positionOf(cell)[0], top, bottom)));
}

/** Return the form fields for the selected cells, and the values for the label that describes them. */
function describeSelection(cells) {
  if (table.hasAttribute("data-range")) {
    const [start, end] = [cells[0].dataset.from, cells.at(-1).dataset.to];
    return [{ from: [start], to: [end] }, { start: start.replace("T", " "), end: end.replace("T", " ") }];
  }
  const distinct = (values) => [...new Set(values)].filter(Boolean);
  const headings = distinct(cells.map((cell) => table.rows[0].cells[cell.cellIndex].querySelector("a")));
  const run = headings.map((link) => new URL(link.href).searchParams.get("run"));
  const rows = distinct(cells.map((cell) => cell.parentElement));
  const named = rows[0].rowIndex ? rows : [];
  const [task, group] = ["task", "group"].map((kind) => distinct(named.map((row) => row.dataset[kind])));
  // An expanded group counts as a whole only if none of its task rows are selected.
  const whole = group.filter((name) => !task.length || named.some((row) => row.dataset.group === name && row.querySelector("td a")));
  return [{ run, task, group: whole }, { runs: run.length, tasks: named.length ? task.length + whole.length : "*" }];
}

function showSelection() {
  const cells = selectedCells();
  for (const cell of table.querySelectorAll(".picked")) cell.classList.remove("picked");
  for (const cell of cells) cell.classList.add("picked");
  const form = document.getElementById("block");
  if (!form || (form.hidden = !cells.length)) return;
  const [fields, values] = describeSelection(cells);
  for (const input of form.querySelectorAll("input:not([name=dag])")) input.remove();
  for (const [name, list] of Object.entries(fields)) {
    form.append(...list.map((value) => Object.assign(document.createElement("input"), { type: "hidden", name, value })));
  }
  const output = form.querySelector("output");
  output.value = output.dataset.template.replace(/{(\w+)}/g, (_, name) => values[name]);
}

function extendTo(cell) {
  if (!isSelectable(cell)) return;
  if (!isSelectable(anchor) || !table.contains(anchor)) anchor = cell;
  head = cell;
  showSelection();
}

function move(from, [down, across]) {
  let [row, column] = positionOf(from);
  while (table.rows[(row += down)] && between((column += across), 0, table.rows[1].cells.length)) {
    const cell = table.rows[row].cells[column];
    if (cell?.querySelector("a")) return cell;
  }
  return from;
}

document.addEventListener("focusin", ({ target }) => {
  if (!cellOf(target) || !target.matches("a")) return;
  if (tabStop) tabStop.tabIndex = -1;
  (tabStop = target).tabIndex = 0;
});

document.addEventListener("keydown", (event) => {
  if (!table?.isConnected || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const [key, cell] = [keyOf(event), cellOf(event.target)];
  const byLetter = (key === "j" || key === "k") && shortcutsEnabled() && !event.target.matches("input, select, textarea");
  if (key === "Escape" && head) head = null;
  else if (cell && (byLetter || (key.startsWith("Arrow") && STEPS[key]))) {
    const next = move(cell, STEPS[key]);
    if (!head) anchor = cell;
    if (event.shiftKey) extendTo(next);
    else head = null;
    next.querySelector("a").focus();
  } else if (byLetter) tabStop?.focus();
  else return;
  event.preventDefault();
  showSelection();
});

document.addEventListener("pointerdown", (event) => {
  pressed = event.pointerType === "mouse" && !event.button ? cellOf(event.target) : null;
  if (!pressed) return;
  if (event.shiftKey) return extendTo(pressed);
  [anchor, head] = [pressed, null];
  showSelection();
});

document.addEventListener("pointerover", (event) => {
  const cell = cellOf(event.target);
  if (event.buttons === 1 && isSelectable(pressed) && (head || cell !== pressed)) extendTo(cell);
});

document.addEventListener("click", (event) => head && event.detail && cellOf(event.target) && event.preventDefault(), { capture: true });
document.addEventListener("dragstart", (event) => table?.contains(event.target) && event.preventDefault());
