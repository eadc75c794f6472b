// The one dialog. It shows an action's form, and keeps its preview in step with what is typed.

import { fetchPage, morph } from "./swap.js";

const TYPING_MS = 150;
const RETRY_MS = 2000;
const TIMEOUT_MS = 45000;
const dialog = document.getElementById("dialog");
let typing, previewing;

function cancelPreview() {
  clearTimeout(typing);
  previewing?.abort();
}

export function open(sheet) {
  cancelPreview();
  const shown = dialog.open && dialog.firstElementChild;
  // A form that was refused keeps what was typed into it, a password or a file too.
  if (shown && shown.getAttribute("action") === sheet.getAttribute("action") && sheet.querySelector("#problem, [role=status]")) {
    morph(shown, sheet);
  } else {
    dialog.replaceChildren(sheet);
    if (!dialog.open) dialog.showModal();
    (sheet.querySelector("[autofocus]") ?? sheet.querySelector(".body :is(input:not([type=hidden]), select, textarea), footer a"))?.focus();
  }
  dialog.querySelector("[aria-invalid]")?.focus();
  dialog.querySelector(".conflict")?.scrollIntoView({ block: "nearest" });
}

async function preview(form, button) {
  previewing = new AbortController();
  const fields = new URLSearchParams(new FormData(form, button));
  const isPost = form.getAttribute("method") === "post";
  const address = form.getAttribute("action") + (isPost ? "" : `?${fields}`);
  // A connection test may take longer than a preview, and the server limits it.
  const signal = button ? previewing.signal : AbortSignal.any([previewing.signal, AbortSignal.timeout(TIMEOUT_MS)]);
  let page;
  try {
    ({ page } = await fetchPage(address, { signal, ...(isPost && { method: "POST", body: fields }) }));
  } catch (error) {
    if (error.name === "AbortError") return;
  }
  // What a proxy answers for a server that is away is none of our pages.
  document.getElementById("page").dataset.health = page?.getElementById("page")?.dataset.health ?? "lost";
  if (page?.getElementById("sheet")) morph(form, page.getElementById("sheet"), { live: true });
  else retryPreview(form, page?.querySelector("#refusal h1 + p")?.textContent);
}

/** Say that the preview is out of date, and ask again until one comes, which takes the notice away. */
function retryPreview(form, refusal) {
  const verdict = form.querySelector("#verdict");
  if (verdict && !form.hasAttribute("data-stale")) {
    const notice = Object.assign(document.createElement("p"), { className: "callout warning" });
    notice.textContent = refusal ?? verdict.dataset.ifStale;
    verdict.replaceChildren(notice);
  }
  form.toggleAttribute("data-stale", true);
  typing = setTimeout(() => form.isConnected && preview(form), RETRY_MS);
}

/** Send the form by a button that only asks for an answer, such as Test, and say so until the answer is here. */
async function ask(form, button) {
  const pending = Object.assign(document.createElement("p"), { id: "pending", className: "callout", role: "status" });
  pending.textContent = button.dataset.pending;
  form.querySelector("#preview").replaceChildren(pending);
  pending.scrollIntoView({ block: "nearest" });
  await preview(form, button);
  pending.remove();
  form.querySelector("[data-answer]")?.scrollIntoView({ block: "nearest" });
}

document.addEventListener("input", ({ target }) => {
  const form = target.form;
  // An answer is about the fields as they were.
  if (form?.querySelector("[data-answer], #pending")) {
    cancelPreview();
    form.querySelector("#preview").replaceChildren();
  }
  if (!form?.hasAttribute("data-previews") || target.type === "password") return;
  cancelPreview();
  // Its button names a plan, which is out of date until the new one is here.
  if (form.elements.plan?.value) form.querySelector("#confirm").disabled = true;
  typing = setTimeout(() => preview(form), TYPING_MS);
});

document.addEventListener("submit", async (event) => {
  cancelPreview();
  if (event.submitter?.dataset.pending) {
    event.preventDefault();
    return ask(event.target, event.submitter);
  }
  if (!event.target.matches("dialog .search")) return;
  event.preventDefault();
  await preview(event.target);
  dialog.querySelector("#found a")?.click();
}, { capture: true });

dialog.addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [...dialog.querySelectorAll(".search :is(input, a)")];
  if (!stops.length) return;
  if (step) stops[stops.indexOf(document.activeElement) + step]?.focus();
  else if (event.key === "Escape") dialog.close(); // A search field would only empty itself.
  else return;
  event.preventDefault();
});

dialog.addEventListener("pointerdown", (event) => {
  if (event.target === dialog && !dialog.querySelector("footer")) dialog.close();
});

dialog.addEventListener("close", () => {
  if (dialog.open) return;
  cancelPreview();
  dialog.replaceChildren();
});
