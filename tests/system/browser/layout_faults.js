// Returns what is wrong with the layout of the open dialog, or else of the page. Each of `texts` must be readable.
(texts) => {
  const root = document.querySelector("dialog[open]") ?? document.body;
  const faults = [];
  const isShown = (element) => element.checkVisibility({ visibilityProperty: true }) && !element.closest(".visually-hidden, .skip");
  const nameOf = (element) => `<${element.localName} class="${element.className}"> ${element.textContent.trim().slice(0, 40)}`;

  // These are meant to be scrolled or panned sideways.
  const WIDE = ".tabs, .segments, .canvas, .source, .log, .grid, .gantt, .prose";
  for (const element of [document.documentElement, root, ...root.querySelectorAll("main, .scroller, .body, .plan")]) {
    if (element.scrollWidth > element.clientWidth + 1 && !element.querySelector(WIDE)) {
      faults.push(`scrolls sideways: ${nameOf(element)}`);
    }
  }
  const edge = root.getBoundingClientRect();
  for (const element of root.querySelectorAll("a, button, summary, input, select, textarea, h1, h2, .list td, .list tbody th")) {
    if (!isShown(element) || element.closest(`${WIDE}, .tags`)) continue;
    const box = element.getBoundingClientRect();
    if (box.right > Math.min(edge.right, innerWidth) + 1 || box.left < edge.left - 1) faults.push(`off the edge: ${nameOf(element)}`);
    const least = element.matches("[type=datetime-local]") ? 180 : element.matches("[type=date]") ? 115 : 60;
    if (element.matches("input:not([type=checkbox], [type=radio]), select, textarea") && box.width < least) {
      faults.push(`too narrow to fill in: ${element.name}`);
    }
  }

  const ruler = new OffscreenCanvas(1, 1).getContext("2d");
  for (const input of [...root.querySelectorAll("input[placeholder]")].filter(isShown)) {
    const style = getComputedStyle(input);
    ruler.font = `${style.fontSize} ${style.fontFamily}`;
    const room = input.clientWidth - parseFloat(style.paddingLeft) - parseFloat(style.paddingRight);
    if (ruler.measureText(input.placeholder).width > room) faults.push(`placeholder cut off: ${input.placeholder}`);
  }
  for (const time of [...root.querySelectorAll("time")].filter(isShown)) {
    const date = new Range();
    date.setStart(time.firstChild, 0);
    date.setEnd(time.firstChild, time.textContent.split(" ")[0].length);
    if (date.getClientRects().length > 1) faults.push(`date split across lines: ${time.textContent}`);
  }

  // A text can be read if every box around it has room for all of it, and it is not squeezed into a sliver.
  const canBeRead = (node, text) => {
    const range = new Range();
    range.setStart(node, node.data.indexOf(text));
    range.setEnd(node, node.data.indexOf(text) + text.length);
    const box = range.getBoundingClientRect();
    if (!isShown(node.parentElement) || !box.width || range.getClientRects().length > 3) return false;
    for (let parent = node.parentElement; parent; parent = parent.parentElement) {
      const style = getComputedStyle(parent), room = parent.getBoundingClientRect();
      if (style.overflowX !== "visible" && box.right > room.right + 1) return false;
      if (style.overflowY === "auto") return true;
      if (style.overflowY === "hidden" && box.bottom > room.bottom + 3) return false;
    }
    return box.right <= innerWidth;
  };
  const nodes = [], walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes.filter((node) => isShown(node.parentElement))) {
    const range = new Range();
    range.selectNode(node);
    const box = range.getBoundingClientRect();
    if (box.width < 60 && box.height > 80) faults.push(`squeezed: ${nameOf(node.parentElement)}`);
  }
  // A text that stands in a table must be read there.
  for (const text of texts) {
    const all = nodes.filter((node) => node.data.includes(text));
    const inTable = all.filter((node) => node.parentElement.closest(".list tbody"));
    if (!(inTable.length ? inTable : all).some((node) => canBeRead(node, text))) faults.push(`cannot be read: ${text}`);
  }
  for (const header of root.querySelectorAll(".list tbody th")) {
    if (header.scrollWidth > header.clientWidth + 1) faults.push(`cut off: ${nameOf(header)}`);
  }
  return [...new Set(faults)];
}
