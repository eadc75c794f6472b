// Pans and zooms a graph. The graph is fitted to its pane until the user moves it.

const MAX_FIT_SCALE = 1.15;
const READABLE_SCALE = 0.75;
const NARROW_WIDTH = 500;
let canvas, size, revealedId;
/** The point of the graph at the centre of the pane, and the scale. Null while the graph is fitted. */
let camera = null;

const resizing = new ResizeObserver(() => render());
const drawing = () => canvas.querySelector(".drawing");

export function attach(element, options) {
  const isNew = element !== canvas;
  if (isNew) {
    resizing.disconnect();
    resizing.observe((canvas = element));
    listen();
  }
  if (isNew || size !== drawing().dataset.size) camera = null;
  size = drawing().dataset.size;
  const wanted = canvas.querySelector(".found") ?? canvas.querySelector(".chosen") ?? (isNew ? firstBoxOnPhone() : null);
  if (!options.live && wanted && (wanted.id !== revealedId || !camera)) reveal(wanted);
  revealedId = wanted?.id;
  render();
}

/** Return the box to open at in a narrow pane, where a whole graph is unreadable: a failed one, or the first. */
function firstBoxOnPhone() {
  return canvas.clientWidth < NARROW_WIDTH ? (canvas.querySelector(".box.s-failed") ?? canvas.querySelector(".box")) : null;
}

function fitted() {
  const [width, height] = size.split(" ").map(Number);
  const scale = Math.min(canvas.clientWidth / width, canvas.clientHeight / height, MAX_FIT_SCALE) || 1;
  return { x: width / 2, y: height / 2, scale };
}

function render() {
  const { x, y, scale } = camera ?? fitted();
  const [width, height] = [canvas.clientWidth / scale, canvas.clientHeight / scale];
  if (width && height) drawing().setAttribute("viewBox", [x - width / 2, y - height / 2, width, height].join(" "));
}

/** Centre on a box, unless it is visible and readable already. */
function reveal(box) {
  const now = camera ?? fitted();
  const { e: left, f: top } = box.transform.baseVal[0].matrix;
  const [x, y] = [left + box.getBBox().width / 2, top + 23];
  const inside = Math.abs(x - now.x) * now.scale < canvas.clientWidth / 2 - 40 && Math.abs(y - now.y) * now.scale < canvas.clientHeight / 2 - 20;
  if (!inside || now.scale < READABLE_SCALE - 0.15) camera = { x, y, scale: Math.max(now.scale, READABLE_SCALE) };
}

/** Zoom by a factor, keeping in place the point that is `[across, down]` from the centre. */
function zoom(factor, [across, down] = [0, 0]) {
  const now = camera ?? fitted();
  const scale = Math.min(Math.max(now.scale * factor, fitted().scale / 2), 3);
  const shift = 1 / now.scale - 1 / scale;
  camera = { x: now.x + across * shift, y: now.y + down * shift, scale };
  render();
}

function listen() {
  let dragDistance = 0;
  canvas.addEventListener("wheel", (event) => {
    if (canvas.closest(".lineage") && !event.ctrlKey) return; // On the asset pages the wheel scrolls the page.
    event.preventDefault();
    const { left, top, width, height } = canvas.getBoundingClientRect();
    zoom(Math.exp(-event.deltaY / (event.ctrlKey ? 150 : 500)), [event.clientX - left - width / 2, event.clientY - top - height / 2]);
  });
  canvas.addEventListener("pointerdown", () => (dragDistance = 0));
  canvas.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
    if (buttons !== 1 || (dragDistance += Math.hypot(movementX, movementY)) < 4) return;
    const { x, y, scale } = camera ?? fitted();
    camera = { x: x - movementX / scale, y: y - movementY / scale, scale };
    render();
  });
  canvas.addEventListener("click", (event) => {
    const button = event.target.closest("[data-zoom]")?.dataset.zoom;
    if (button === "fit") camera = null;
    else if (button) zoom(button === "plus" ? 1.3 : 1 / 1.3);
    else if (event.detail && dragDistance >= 4) event.preventDefault();
    render();
  });
  canvas.addEventListener("focusin", ({ target }) => {
    if (target.matches(".box:focus-visible")) reveal(target);
    render();
  });
  canvas.addEventListener("dragstart", (event) => event.preventDefault());
}
