// Usage over time. A workload's page shows the same parts for that workload alone.

import { addressOf, changed, currentQuery, workloadAddress } from "./address.js";
import { advicePanel } from "./advice.js";
import { chart, draw, instant } from "./charts.js";
import { h } from "./dom.js";
import { age, count, number, percent, size, whole } from "./format.js";
import { Panel } from "./panel.js";
import { bar, card, empty, faint, heading, legend, link, menu, notes, table, tile, tiles } from "./parts.js";

const SPANS = [["24h", "Last 24 hours"], ["", "Last 7 days"], ["30d", "Last 30 days"], ["90d", "Last 90 days"], ["365d", "Last year"]];
const GROUPINGS = [["", "By queue"], ["namespace", "By namespace"], ["workload", "By workload"], ["model", "By model"]];
const USE = [
  ["Used", "used", ({ total }) => total.usedGpuHours],
  ["Idle", "idle", ({ total }) => total.idleGpuHours],
  ["Not measured", "unknown", ({ total }) => total.unknownGpuHours],
];

export const spanMenu = () => menu("since", "Time span", SPANS);
export const useChart = (usage) => card("Used and idle", unit(usage), chart("use", "GPU hours that were used and left idle, over time"));
export const drawUse = (usage, within) => draw(within.querySelector("canvas.use"), usage ?? {}, USE);
export const covered = (usage) => (usage ? `From ${instant(usage.since)} to ${instant(usage.until)}, UTC.` : " ");

export function usageView() {
  const source = () => addressOf("api/usage", currentQuery());
  const advice = advicePanel(() => ({ namespace: currentQuery().namespace }));
  return { title: "Usage", panels: [new Panel({ source, seconds: 30, head, body, after }), advice] };
}

function head(usage) {
  const download = h("a.button", { href: addressOf("usage.csv", currentQuery()), download: "gpu-usage.csv" }, "Download CSV");
  const { namespace } = currentQuery();
  const back = namespace && link(changed({ namespace: "" }), "Show all that you may see");
  return heading(namespace ? `Usage of ${namespace}` : "Usage", [covered(usage), " ", back], spanMenu(), menu("by", "Grouping", GROUPINGS), download);
}

function body(usage) {
  if (!usage.rows.length) {
    return [notes(usage.notes), empty("Nothing is recorded for this time", "Hours show here within a minute of a pod's start.")];
  }
  const by = usage.by.replace("label:", "");
  const held = card(`Held, by ${by}`, unit(usage), chart("held", `GPU hours held by ${by}, over time. The table has the sums.`));
  return [notes(usage.notes), totals(usage), h("div.pair", held, useChart(usage)), rows(usage, by), mostIdle(usage)];
}

function after(usage, within) {
  const series = (usage?.charted ?? []).map((name, index) => [name, `series-${index}`, ({ held }) => held[index]]);
  if (usage?.bars.some(({ held }) => held.at(-1))) series.push(["All others", "unknown", ({ held }) => held.at(-1)]);
  draw(within.querySelector("canvas.held"), usage ?? {}, series);
  drawUse(usage, within);
}

const unit = ({ hourly }) => `GPU hours in each ${hourly ? "hour" : "day"}`;
const measured = (row) => row.heldGpuHours - row.unknownGpuHours;

export function totals({ total, priced }) {
  const remark = (text) => h("p.faint", text);
  const share = (hours) => remark(hours == null || !measured(total) ? "Nothing was measured" : `${percent(hours, measured(total))} of the measured hours`);
  return tiles(
    tile("Held", number(total.heldGpuHours), "GPU hours", remark(`${number(total.borrowedGpuHours)} of them borrowed`)),
    tile("Used", number(total.usedGpuHours), "GPU hours", share(total.usedGpuHours)),
    tile("Wasted", number(total.idleGpuHours), "GPU hours idle", share(total.idleGpuHours)),
    total.savedGpuHours > 0 &&
      tile("Saved", number(total.savedGpuHours), "GPU hours", remark(`By suspension${priced ? `, worth ${number(total.savedCost)}` : ""}`)),
    total.waitedSeconds != null && tile("Waited", age(total.waitedSeconds), "by all pods", remark(count(total.evictions, "eviction"))),
    priced && tile("Cost", number(total.cost), "", remark("Held hours at today's prices")),
  );
}

function named(name, by, namespace) {
  if (name.endsWith(")")) return faint(name);
  if (by === "queue") return link(addressOf("queues", { queue: name }), name);
  if (by === "namespace") return link(changed({ namespace: name, by: "workload" }), name);
  if (by !== "workload") return name;
  const [first, ...rest] = name.split("/");
  return link(namespace ? workloadAddress(namespace, name) : workloadAddress(first, rest.join("/")), name);
}

function split(row, scale) {
  return bar(scale, [["used", measured(row) - (row.idleGpuHours ?? 0)], ["idle", row.idleGpuHours], ["unknown", row.unknownGpuHours]]);
}

function rows(usage, title) {
  const columns = [title, "Share", ">Held", ">Borrowed", ">Used", ">Idle", ">Not measured", ">Peak memory", ">Waited", ">Evictions"];
  const extras = [usage.total.savedGpuHours > 0 && [">Saved", "savedGpuHours"], usage.priced && [">Cost", "cost"]].filter(Boolean);
  const cells = usage.rows.map((row) => [
    named(row.name, usage.by, usage.namespace),
    split(row, usage.rows[0].heldGpuHours),
    ...[row.heldGpuHours, row.borrowedGpuHours, row.usedGpuHours, row.idleGpuHours, row.unknownGpuHours].map(number),
    size(row.peakMemoryBytes),
    age(row.waitedSeconds),
    whole(row.evictions),
    ...extras.map(([, key]) => number(row[key])),
  ]);
  const more = usage.allRows > cells.length && h("p.more.faint", `The CSV has all ${whole(usage.allRows)} rows.`);
  const key = legend(USE.map(([text, tone]) => [tone, text]));
  return card(`GPU hours by ${title}`, key, table([...columns, ...extras.map(([name]) => name)], cells), more);
}

function mostIdle({ mostIdle, namespace }) {
  const scale = Math.max(...mostIdle.map((row) => row.heldGpuHours));
  const cells = mostIdle.map((row) => [
    named(row.name, "workload", namespace),
    split(row, scale),
    number(row.heldGpuHours),
    number(row.idleGpuHours),
    percent(row.idleGpuHours, measured(row)),
  ]);
  const columns = ["Workload", "Share", ">Held", ">Idle", ">Wasted"];
  return cells.length > 0 && card("Most waste", "The workloads that left the most GPU hours idle", table(columns, cells));
}
