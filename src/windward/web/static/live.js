// Live updates: the server sends an event when the database changes, and a visible page then fetches itself again.

import { fetchPage, withPinnedRuns, show } from "./swap.js";

const MIN_INTERVAL_MS = 300;
const HEARTBEAT_TIMEOUT_MS = 12000;
const RETRY_MS = 2000;

const page = document.getElementById("page");
let stream, streamAddress, watchdog, fetching;
let stale = false;
let pauses = 0;
let position = page.dataset.position;

/** Pause live updates, so that they cannot undo the user's action. Return a function that resumes them. */
export function pauseUpdates() {
  pauses++;
  fetching?.abort();
  return () => {
    pauses--;
    update();
  };
}

async function update() {
  if (!stale || fetching || pauses || document.hidden) return;
  fetching = new AbortController();
  stale = false;
  const began = performance.now();
  try {
    const fresh = await fetchPage(withPinnedRuns(location.href), { signal: fetching.signal });
    show(fresh.page, { live: true });
  } catch (error) {
    if (error.name === "AbortError") stale = true;
    else onDisconnect();
  }
  // Fetch a slow page less often, since the scheduler runs in the process that renders it.
  await new Promise((resume) => setTimeout(resume, Math.max(MIN_INTERVAL_MS, 3 * (performance.now() - began))));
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
  stream = streamAddress = null;
}

function onDisconnect() {
  close();
  page.dataset.health = "lost";
  // Fetch the page before reconnecting, to find out whether the login has expired.
  watchdog = setTimeout(refresh, RETRY_MS);
}

function connect() {
  if (document.hidden || !page.dataset.stream) return close();
  if (streamAddress === page.dataset.stream) return;
  close();
  const url = new URL((streamAddress = page.dataset.stream), location);
  url.searchParams.set("from", position);
  stream = new EventSource(url);
  stream.onerror = onDisconnect;
  watchdog = setTimeout(onDisconnect, HEARTBEAT_TIMEOUT_MS);
  stream.addEventListener("change", (event) => {
    position = event.lastEventId;
    refresh();
  });
  stream.addEventListener("beat", ({ data }) => {
    clearTimeout(watchdog);
    watchdog = setTimeout(onDisconnect, HEARTBEAT_TIMEOUT_MS);
    // The duration of a running task grows without any change in the database.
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
