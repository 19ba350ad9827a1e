// Shows the view that the address names, and changes the address as links and filters are used.

import { ROOT, addressOf, changed, currentPath } from "./address.js";
import { h } from "./dom.js";
import { mapView } from "./map.js";
import { ask } from "./panel.js";
import { queuesView } from "./queues.js";
import { usageView } from "./usage.js";
import { workloadView } from "./workload.js";

const VIEWS = { "": mapView, queues: queuesView, usage: usageView, workloads: workloadView };
const main = document.querySelector("main");
let shown = { path: null, panels: [] };

function show() {
  const path = currentPath();
  if (path !== shown.path) {
    for (const each of shown.panels) each.stop();
    for (const each of Object.values(Chart.instances)) each.destroy();
    const [name, ...rest] = path.split("/").map(decodeURIComponent);
    const { title, panels } = VIEWS[name](...rest);
    document.title = `${title} · gpuslice`;
    main.replaceChildren(...panels.map((each) => each.element));
    for (const each of document.querySelectorAll("header nav a")) {
      each.ariaCurrent = each.pathname === location.pathname ? "page" : null;
    }
    if (shown.path !== null) main.focus({ preventScroll: true });
    shown = { path, panels };
  }
  for (const each of shown.panels) each.start();
}

async function showScope() {
  const { data } = await ask(addressOf("api/about"));
  if (!data) return void setTimeout(showScope, 3000);
  const scope = data.namespace ? ["Namespace ", h("strong", data.namespace)] : ["All namespaces"];
  document.querySelector("#scope").replaceChildren(...scope, ` · ${data.version}`);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([download])");
  if (!link?.pathname.startsWith(ROOT) || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  show();
  scrollTo(0, 0);
});

let typing;
document.addEventListener("input", ({ target }) => {
  history.replaceState(null, "", changed({ [target.name]: target.value, page: "" }));
  clearTimeout(typing);
  typing = setTimeout(show, target.matches("select") ? 0 : 150);
});

document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.focus();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || show());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show); // The charts must be drawn again.
addEventListener("popstate", show);
show();
showScope();
