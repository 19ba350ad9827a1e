// The live map of nodes, GPUs and slices.

import { addressOf, changed, currentQuery, workloadAddress } from "./address.js";
import { h } from "./dom.js";
import { UNKNOWN, age, count, gibibytes, number, whole } from "./format.js";
import { Panel } from "./panel.js";
import { METER_LEGEND, badge, card, empty, faint, heading, legend, link, menu, meter, notes, tile, tiles } from "./parts.js";
import { isSuspended, sliceState, suspension } from "./suspension.js";

const SHOW = [["", "All GPUs"], ["problems", "With a problem"], ["idle", "With idle slices"], ["suspended", "With suspended slices"], ["free", "Free"]];
const STATES = { sick: ["unhealthy", "bad"], drained: ["drained", "warn"], withheld: ["withheld", "warn"] };

export function mapView() {
  const source = () => addressOf("api/map", currentQuery());
  return { title: "Map", panels: [new Panel({ source, seconds: 2, head, body })] };
}

function head(map) {
  const search = { type: "search", name: "search", value: currentQuery().search, "aria-label": "Search" };
  return heading(
    "Map",
    "What each GPU and slice is guaranteed, and what it uses now.",
    h("input", { ...search, placeholder: "Search pods, nodes, models", spellcheck: "false" }),
    menu("queue", "Queue", [["", "All queues"], ...(map?.queues ?? []).map((name) => [name, name])]),
    menu("show", "Show", SHOW),
  );
}

function body(map) {
  const { search, queue, show, node: only } = currentQuery();
  const clear = (search || queue || show || only) && link(addressOf(""), "Show everything");
  if (!map.allNodes) return [notes(map.notes), empty("No GPUs to show", "Nodes and slices appear here as they come.")];
  if (!map.nodes.length) return [notes(map.notes), empty("Nothing matches", clear)];
  const shown = clear ? `${whole(map.cells.length)} of ${count(map.allNodes, "node")}` : count(map.allNodes, "node");
  return [
    notes(map.notes),
    totals(map),
    h("div", map.pages > 1 && overview(map)),
    h("div.between", h("span", faint(`${shown}. Figures are used / guaranteed.`), " ", clear), pager(map), legend(METER_LEGEND)),
    h("div.nodes", map.nodes.map(node)),
  ];
}

function totals({ memory, compute, problems, suspended, ...map }) {
  const inGpus = (value) => number(value == null ? null : Math.round(value / 10) / 10);
  const share = (amount, write) => [
    meter(amount, amount.limit),
    h("p.faint", `${write(amount.guaranteed)} guaranteed, of ${write(amount.limit)}`),
  ];
  const found = Object.entries(problems);
  const remarks = [
    found.map(([words, many]) => link(changed({ show: "problems", page: "" }), badge(`${many} ${words}`, "bad"))),
    map.idleSlices > 0 && link(changed({ show: "idle", page: "" }), badge(count(map.idleSlices, "idle slice"), "warn")),
  ];
  const many = found.reduce((sum, [, each]) => sum + each, 0);
  const isKnown = map.nodes.some(({ gpus }) => gpus.some(({ state }) => state !== "unknown"));
  const noProblem = isKnown ? ["OK", "no known problem"] : [UNKNOWN, "not known"];
  return tiles(
    tile("GPUs", whole(map.gpus), `with ${count(map.slices, "slice")}`, h("p.faint", map.freeGpus == null ? "" : `${whole(map.freeGpus)} wholly free`)),
    tile("Memory", gibibytes(memory.used), "GiB used", share(memory, gibibytes)),
    tile("GPU time", inGpus(compute.used), "GPUs used", share(compute, inGpus)),
    suspended.slices > 0 &&
      tile("Saved now", number(suspended.gpus), "GPUs", h("p.badges", link(changed({ show: "suspended", page: "" }), badge(count(suspended.slices, "suspended slice"), "calm")))),
    tile("Health", ...(many ? [whole(many), many > 1 ? "problems" : "problem"] : noProblem), h("p.badges", remarks)),
  );
}

function overview(map) {
  const cells = map.cells.map(([name, guaranteed, problem]) =>
    h(problem ? "a.problem" : "a", {
      href: changed({ node: name, page: "" }),
      title: `${name}: ${guaranteed}% guaranteed${problem ? ", with a problem" : ""}`,
      style: `--full: ${Math.min(guaranteed, 100)}%`,
      tabindex: -1, // The search finds a node sooner than hundreds of presses of Tab.
    }),
  );
  return card("Nodes", "A square is a node. The bluer it is, the more of it is guaranteed.", h("div.cells", cells));
}

function pager({ page, pages }) {
  const to = (other, text) => h("a.button", { href: other >= 1 && other <= pages && changed({ page: other }) }, text);
  const parts = pages > 1 && [to(page - 1, "Previous"), faint(`Page ${page} of ${pages}`), to(page + 1, "Next")];
  return h("span.pager", parts);
}

function node({ name, plugin, agent, gpus }) {
  const down = agent === "down" ? "agent down" : plugin === "down" && "plugin down";
  return h(
    "section.card.node",
    h("div.row.title", h("h2", name, " ", down && badge(down, "bad")), faint("Memory, GiB"), faint("Time")),
    gpus.map(gpu),
  );
}

function gpu(of) {
  const state = STATES[of.state];
  return h(
    "div.gpu",
    h(
      "div.row",
      h("span.name", { title: of.uuid }, h("strong", of.name), " ", faint(of.product), " ", state && badge(...state)),
      amounts(of, of),
    ),
    state && h(`p.message.${state[1]}`, of.message || of.reason),
    of.slices.map((each) => slice(each, of)),
    of.otherSlices > 0 && h("p.slice.faint", count(of.otherSlices, "other slice")),
  );
}

function slice(of, on) {
  const name = of.pods.length === 1 ? of.pods[0] : of.claim;
  const address = workloadAddress(of.namespace, `${of.pods.length === 1 ? "pod" : "claim"}/${name}`);
  const limit = of.compute.limit < 100 && `limit ${of.compute.limit}%`;
  const title = [`${of.namespace}/${name}`, of.queue && `queue ${of.queue}`, limit].filter(Boolean).join(", ");
  const named = (remark) => h("span.name", h("a", { href: address, title }, faint(`${of.namespace}/`), name), remark);
  if (isSuspended(of)) return h("div.row.slice", named(), h("span.wide", suspension(of.suspension, of.memory.guaranteed)));
  const remark = sliceState(of) || (of.idle ? badge(`idle ${age(of.idleSeconds)}`, "warn") : of.pods.length > 1 && badge(count(of.pods.length, "pod")));
  return h("div.row.slice", named(remark), amounts(of, on));
}

function amounts({ memory, compute, state, suspended }, on) {
  const isFree = state === "healthy" && memory.guaranteed === 0 && !(compute.used >= 1) && !suspended.slices;
  const figures = (amount, write, unit) => h("span.figures", `${write(amount.used)} `, faint(`/ ${write(amount.guaranteed)}${unit}`));
  return [
    h("span.amount", meter(memory, on.memory.limit), isFree ? h("span.figures.faint", `${gibibytes(memory.limit)} free`) : figures(memory, gibibytes, "")),
    h("span.amount", meter(compute, 100), isFree ? h("span.figures.faint", "free") : figures(compute, whole, "%")),
  ];
}
