// Pans and zooms a drawing. It stays fitted to its pane until someone moves it.

const MOST_FITTED = 1.15;
const READABLE = 0.75;
const NARROW = 500;
let canvas, size, found;
/** The point of the drawing that is in the middle of the pane, and the scale. Null while it is fitted. */
let camera = null;

const resizing = new ResizeObserver(() => look());
const drawing = () => canvas.querySelector(".drawing");

export function adopt(element, how) {
  const isNew = element !== canvas;
  if (isNew) {
    resizing.disconnect();
    resizing.observe((canvas = element));
    listen();
  }
  if (isNew || size !== drawing().dataset.size) camera = null;
  size = drawing().dataset.size;
  const wanted = canvas.querySelector(".found") ?? canvas.querySelector(".chosen") ?? (isNew ? startOnPhone() : null);
  if (!how.live && wanted && (wanted.id !== found || !camera)) reveal(wanted);
  found = wanted?.id;
  look();
}

/** A whole graph cannot be read in a narrow pane, which opens at a failure or at the first box instead. */
function startOnPhone() {
  return canvas.clientWidth < NARROW ? (canvas.querySelector(".box.s-failed") ?? canvas.querySelector(".box")) : null;
}

function fitted() {
  const [width, height] = size.split(" ").map(Number);
  const scale = Math.min(canvas.clientWidth / width, canvas.clientHeight / height, MOST_FITTED) || 1;
  return { x: width / 2, y: height / 2, scale };
}

function look() {
  const { x, y, scale } = camera ?? fitted();
  const [width, height] = [canvas.clientWidth / scale, canvas.clientHeight / scale];
  if (width && height) drawing().setAttribute("viewBox", [x - width / 2, y - height / 2, width, height].join(" "));
}

/** Go to a box, unless it can be read where it is. */
function reveal(box) {
  const now = camera ?? fitted();
  const { e: left, f: top } = box.transform.baseVal[0].matrix;
  const [x, y] = [left + box.getBBox().width / 2, top + 23];
  const inside = Math.abs(x - now.x) * now.scale < canvas.clientWidth / 2 - 40 && Math.abs(y - now.y) * now.scale < canvas.clientHeight / 2 - 20;
  if (!inside || now.scale < READABLE - 0.15) camera = { x, y, scale: Math.max(now.scale, READABLE) };
}

/** The point that is `[across, down]` from the middle stays where it is. */
function zoom(factor, [across, down] = [0, 0]) {
  const now = camera ?? fitted();
  const scale = Math.min(Math.max(now.scale * factor, fitted().scale / 2), 3);
  const shift = 1 / now.scale - 1 / scale;
  camera = { x: now.x + across * shift, y: now.y + down * shift, scale };
  look();
}

function listen() {
  let travelled = 0;
  canvas.addEventListener("wheel", (event) => {
    if (canvas.closest(".lineage") && !event.ctrlKey) return; // There, the page scrolls.
    event.preventDefault();
    const { left, top, width, height } = canvas.getBoundingClientRect();
    zoom(Math.exp(-event.deltaY / (event.ctrlKey ? 150 : 500)), [event.clientX - left - width / 2, event.clientY - top - height / 2]);
  });
  canvas.addEventListener("pointerdown", () => (travelled = 0));
  canvas.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
    if (buttons !== 1 || (travelled += Math.hypot(movementX, movementY)) < 4) return;
    const { x, y, scale } = camera ?? fitted();
    camera = { x: x - movementX / scale, y: y - movementY / scale, scale };
    look();
  });
  canvas.addEventListener("click", (event) => {
    const button = event.target.closest("[data-zoom]")?.dataset.zoom;
    if (button === "fit") camera = null;
    else if (button) zoom(button === "plus" ? 1.3 : 1 / 1.3);
    else if (event.detail && travelled >= 4) event.preventDefault();
    look();
  });
  canvas.addEventListener("focusin", ({ target }) => {
    if (target.matches(".box:focus-visible")) reveal(target);
    look();
  });
  canvas.addEventListener("dragstart", (event) => event.preventDefault());
}
