// Keeps a visible page up to date: the server says when something has changed, and the page fetches itself again.

import { fetchPage, pinned, show } from "./swap.js";

const LEAST_GAP_MS = 300;
const SILENCE_MS = 12000;
const RETRY_MS = 2000;

const page = document.getElementById("page");
let stream, streamOf, watchdog, fetching;
let stale = false;
let holds = 0;
let position = page.dataset.position;

/** Updates wait until the function that this returns is called, so that they cannot undo what a person does. */
export function hold() {
  holds++;
  fetching?.abort();
  return () => {
    holds--;
    update();
  };
}

async function update() {
  if (!stale || fetching || holds || document.hidden) return;
  fetching = new AbortController();
  stale = false;
  const began = performance.now();
  try {
    const fresh = await fetchPage(pinned(location.href), { signal: fetching.signal });
    show(fresh.page, { live: true });
  } catch (error) {
    if (error.name === "AbortError") stale = true;
    else lose();
  }
  // A page that is slow to make is asked for less often, since the scheduler shares that process.
  await new Promise((resume) => setTimeout(resume, Math.max(LEAST_GAP_MS, 3 * (performance.now() - began))));
  fetching = null;
  update();
}

function refresh() {
  stale = true;
  update();
}

function close() {
  stream?.close();
  clearTimeout(watchdog);
  stream = streamOf = null;
}

function lose() {
  close();
  page.dataset.health = "lost";
  // Fetching the page first finds out whether it was the login that ended.
  watchdog = setTimeout(refresh, RETRY_MS);
}

function connect() {
  if (document.hidden || !page.dataset.stream) return close();
  if (streamOf === page.dataset.stream) return;
  close();
  const url = new URL((streamOf = page.dataset.stream), location);
  url.searchParams.set("from", position);
  stream = new EventSource(url);
  stream.onerror = lose;
  watchdog = setTimeout(lose, SILENCE_MS);
  stream.addEventListener("change", (event) => {
    position = event.lastEventId;
    refresh();
  });
  stream.addEventListener("beat", ({ data }) => {
    clearTimeout(watchdog);
    watchdog = setTimeout(lose, SILENCE_MS);
    // The durations of what runs grow without any change.
    if (data !== page.dataset.health || page.querySelector("#dag a.s-running, .gantt .s-running")) refresh();
  });
}

document.addEventListener("shown", () => {
  position = page.dataset.position;
  connect();
});
document.addEventListener("visibilitychange", () => {
  connect();
  update();
});
addEventListener("pagehide", close);
addEventListener("pageshow", connect);
connect();
