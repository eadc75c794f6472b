// The side panel: resizes it, scrolls its log to the error, and follows a log that is still growing.

const FOLLOW_MS = 500;
const MAX_LINES = 5000;
const root = document.documentElement;
const known = new WeakSet();

const isNew = (element) => element && !known.has(element) && known.add(element);

export function attach(panel, options) {
  const [handle, wrap, log] = ["#resize-handle", "#wrap", ".log"].map((selector) => panel.querySelector(selector));
  if (isNew(handle)) makeResizable(handle);
  const instance = panel.querySelector(".instances [aria-current]");
  if (instance && !options.live) instance.parentElement.scrollTop = instance.offsetTop - instance.parentElement.clientHeight / 3;
  if (isNew(wrap)) {
    wrap.checked = localStorage.wrap !== "off";
    wrap.onchange = () => (root.dataset.wrap = localStorage.wrap = wrap.checked ? "on" : "off");
    wrap.onchange();
  }
  if (isNew(log)) {
    const line = log.querySelector(".linked") ?? (log.matches("[data-tail]:not([data-follow])") && lastErrorLine(log));
    if (line) log.scrollTop = line.offsetTop - log.clientHeight / 3;
    else if (log.hasAttribute("data-tail")) log.scrollTop = log.scrollHeight;
    if (log.dataset.follow) follow(log);
  }
}

function lastErrorLine(log) {
  const errors = [...log.querySelectorAll(".error")];
  return errors.findLast((line) => line.lastChild.textContent.startsWith("Failed: ")) ?? errors.at(-1);
}

function makeResizable(handle) {
  const resize = (percent) => {
    localStorage.panel = handle.ariaValueNow = Math.round(Math.min(Math.max(percent, 25), 80));
    root.style.setProperty("--panel", `${localStorage.panel}%`);
  };
  resize(Number(localStorage.panel) || 45);
  handle.onpointerdown = (event) => handle.setPointerCapture(event.pointerId);
  handle.onpointermove = (event) => handle.hasPointerCapture(event.pointerId) && resize(100 - (100 * event.clientX) / innerWidth);
  handle.onkeydown = (event) => resize(Number(localStorage.panel) + ({ ArrowLeft: 5, ArrowRight: -5 }[event.key] ?? 0));
}

async function follow(log) {
  const url = new URL(log.dataset.follow, location);
  for (let over = false; !over && log.isConnected; ) {
    await new Promise((resume) => setTimeout(resume, FOLLOW_MS));
    url.searchParams.set("after", log.dataset.end);
    const response = document.hidden ? null : await fetch(url).catch(() => null);
    if (!response || response.status === 503) continue; // The page's banner already says that the server is unreachable.
    if (!response.headers.has("Log-End")) return;
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    const skips = response.headers.get("Log-Skips") === "True";
    const oldLines = [...log.querySelectorAll(".line")];
    // The user has scrolled up to read, so remove no lines until they return to the end.
    if (!atEnd && (skips || oldLines.length > MAX_LINES)) continue;
    const html = await response.text();
    for (const line of skips ? oldLines : oldLines.slice(0, -MAX_LINES)) line.remove();
    // The response starts with the unfinished line. Keep that element if it is unchanged, so its text can be selected.
    const unfinished = log.querySelector(".unfinished");
    const fresh = document.createRange().createContextualFragment(html);
    if (unfinished?.textContent === fresh.textContent && fresh.querySelector(".unfinished")) fresh.replaceChildren();
    else unfinished?.remove();
    log.append(fresh);
    updateEarlierLink(log);
    if (atEnd) log.scrollTop = log.scrollHeight;
    log.dataset.end = response.headers.get("Log-End");
    over = response.headers.get("Log-Over") === "True";
  }
}

function updateEarlierLink(log) {
  const [link, start] = [log.querySelector(".more"), log.querySelector(".line")?.id.slice(3) ?? "0"];
  const url = new URL(link.href);
  url.searchParams.set("before", start);
  Object.assign(link, { href: url, hidden: start === "0" });
}
