// The dialog that shows an action's form. Its preview is updated as the user types.

import { fetchPage, morph } from "./swap.js";

const TYPING_MS = 150;
const RETRY_MS = 2000;
const TIMEOUT_MS = 45000;
const dialog = document.getElementById("dialog");
let typingTimer, previewRequest;

function cancelPreview() {
  clearTimeout(typingTimer);
  previewRequest?.abort();
}

export function open(content) {
  cancelPreview();
  const shown = dialog.open && dialog.firstElementChild;
  // A rejected form keeps its input, including passwords and files.
  if (shown && shown.getAttribute("action") === content.getAttribute("action") && content.querySelector("#problem, [role=status]")) {
    morph(shown, content);
  } else {
    dialog.replaceChildren(content);
    if (!dialog.open) dialog.showModal();
    (content.querySelector("[autofocus]") ?? content.querySelector(".body :is(input:not([type=hidden]), select, textarea), footer a"))?.focus();
  }
  dialog.querySelector("[aria-invalid]")?.focus();
  dialog.querySelector(".conflict")?.scrollIntoView({ block: "nearest" });
}

async function preview(form, button) {
  previewRequest = new AbortController();
  const fields = new URLSearchParams(new FormData(form, button));
  const isPost = form.getAttribute("method") === "post";
  const address = form.getAttribute("action") + (isPost ? "" : `?${fields}`);
  // A connection test may take longer than a preview, and the server limits it.
  const signal = button ? previewRequest.signal : AbortSignal.any([previewRequest.signal, AbortSignal.timeout(TIMEOUT_MS)]);
  let page;
  try {
    ({ page } = await fetchPage(address, { signal, ...(isPost && { method: "POST", body: fields }) }));
  } catch (error) {
    if (error.name === "AbortError") return;
  }
  // If the server is unreachable, a proxy may answer with a page that has no #page.
  document.getElementById("page").dataset.health = page?.getElementById("page")?.dataset.health ?? "lost";
  if (page?.getElementById("dialog-form")) morph(form, page.getElementById("dialog-form"), { live: true });
  else retryPreview(form, page?.querySelector("#error-page h1 + p")?.textContent);
}

/** Show a notice that the preview is out of date, and retry. A new preview removes the notice. */
function retryPreview(form, errorText) {
  const message = form.querySelector("#form-message");
  if (message && !form.hasAttribute("data-stale")) {
    const notice = Object.assign(document.createElement("p"), { className: "callout warning" });
    notice.textContent = errorText ?? message.dataset.ifStale;
    message.replaceChildren(notice);
  }
  form.toggleAttribute("data-stale", true);
  typingTimer = setTimeout(() => form.isConnected && preview(form), RETRY_MS);
}

/** Submit the form by a button that changes nothing, such as Test, and show a notice until the result arrives. */
async function submitForResult(form, button) {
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
  // A test result no longer applies once a field has changed.
  if (form?.querySelector("[data-answer], #pending")) {
    cancelPreview();
    form.querySelector("#preview").replaceChildren();
  }
  if (!form?.hasAttribute("data-previews") || target.type === "password") return;
  cancelPreview();
  // The confirm button is tied to the previewed plan, so disable it until the new one arrives.
  if (form.elements.plan?.value) form.querySelector("#confirm").disabled = true;
  typingTimer = setTimeout(() => preview(form), TYPING_MS);
});

document.addEventListener("submit", async (event) => {
  cancelPreview();
  if (event.submitter?.dataset.pending) {
    event.preventDefault();
    return submitForResult(event.target, event.submitter);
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
  else if (event.key === "Escape") dialog.close(); // By default, Escape only clears a search field.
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
