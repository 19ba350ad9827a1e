// Keeps a part of a view current, and says so when it cannot.

import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { prose } from "./parts.js";

const STOPPED = 0;
const TITLES = {
  [STOPPED]: "gpuslice ui has stopped",
  400: "This cannot be shown",
  401: "The cluster does not accept your credentials",
  403: "You may not see this",
  503: "The cluster cannot be reached",
};
const RETRY_SECONDS = 3;

/**
 * Asks `source()` every `seconds` while the page is visible, and draws `head(data)` and `body(data)`.
 * `head` is drawn even with no data. `after(data, element)` runs once they are in the document.
 */
export class Panel {
  element = h("section.panel");
  #options;
  #running = new AbortController();
  #shown = null;

  constructor(options) {
    this.#options = options;
  }

  stop() {
    this.#running.abort();
  }

  async start() {
    this.stop();
    const { signal } = (this.#running = new AbortController());
    this.#draw(null, true);
    do {
      const began = performance.now();
      const source = this.#options.source();
      const { data, failure } = await ask(source, signal);
      if (signal.aborted) return;
      // Through an outage the last figures stay, unless they answer another question.
      const keep = this.#shown?.source === source && (failure?.status === STOPPED || failure?.status >= 500);
      this.#shown = data ? { data, source, at: new Date() } : keep ? this.#shown : null;
      this.#draw(failure, false);
      // A cluster that answers slowly is asked less often.
      const rest = failure ? RETRY_SECONDS : Math.max(this.#options.seconds, (performance.now() - began) / 200);
      await new Promise((resolve) => setTimeout(resolve, rest * 1000));
    } while (!signal.aborted && !document.hidden);
  }

  #draw(failure, busy) {
    const { head, body, after } = this.#options;
    const data = this.#shown?.data;
    this.element.ariaBusy = String(busy);
    patch(
      this.element,
      h("div", head?.(data)),
      h("div", { role: "alert" }, failure && banner(failure, this.#shown?.at)),
      h(failure ? "div.stack.stale" : "div.stack", data ? body(data) : !failure && h("p.loading", "Loading…")),
    );
    after?.(data, this.element);
  }
}

export async function ask(source, signal) {
  try {
    const reply = await fetch(source, { signal });
    return reply.ok ? { data: await reply.json() } : { failure: { status: reply.status, text: await reply.text() } };
  } catch {
    return { failure: { status: STOPPED, text: "Start it again, and open the new address that it prints." } };
  }
}

function banner({ status, text }, since) {
  return h(
    "div.banner.bad",
    h("strong", TITLES[status] ?? "The cluster's answer is an error"),
    h("p", prose(sentence(text))),
    since && h("p", `What follows is from ${since.toLocaleTimeString()}.`),
  );
}
