// The tree of queues, and the workloads that wait in them.

import { addressOf, currentQuery, workloadAddress } from "./address.js";
import { h } from "./dom.js";
import { UNKNOWN, age, count, expectedStart, number, sentence, whole } from "./format.js";
import { Panel } from "./panel.js";
import { METER_LEGEND, badge, bar, card, empty, faint, heading, legend, link, notes, prose, table } from "./parts.js";

export function queuesView() {
  const source = () => addressOf("api/queues", currentQuery());
  return { title: "Queues", panels: [new Panel({ source, seconds: 5, head, body })] };
}

function head() {
  const { queue } = currentQuery();
  if (queue) return heading(`Queue ${queue}`, ["With the queues below it. ", link(addressOf("queues"), "Show all queues")]);
  return heading("Queues", "What each team is guaranteed and holds, in GPUs, and who waits.");
}

function body(found) {
  return [notes(found.notes), found.queues && tree(found), waiting(found), found.queues && [overTime(found), policies(found)]];
}

function tree({ queues, unqueued }) {
  if (!queues.length) {
    const held = unqueued ? ` Work holds ${number(unqueued.used)} GPUs.` : "";
    return empty("No queues", `No GPUQueue applies, so nothing is guaranteed, limited or reclaimed.${held}`);
  }
  const outside = unqueued?.namespaces.length > 0 && { ...unqueued, guarantee: 0, borrowed: unqueued.used, weight: 1 };
  const all = outside ? [...queues, outside] : queues;
  const scale = Math.max(...all.map((each) => Math.max(each.guarantee, each.used ?? 0)));
  const rows = all.map((each) => {
    const own = (each.used ?? 0) - (each.borrowed ?? 0);
    return [
      each === outside ? [h("strong", "No queue"), h("p.faint", each.namespaces.slice(0, 5).join(", "))] : named(each),
      bar(scale, [["used", own], ["held", each.guarantee - own], ["borrowed", each.borrowed]]),
      each.name ? link(addressOf("", { queue: each.name }), number(each.used)) : number(each.used),
      number(each.guarantee),
      number(each.borrowed),
      each.limit == null ? faint("none") : number(each.limit),
      whole(each.weight),
      each.waiting ? badge(whole(each.waiting), "warn") : whole(each.waiting),
    ];
  });
  const columns = ["Queue", "Share", ">Used", ">Guarantee", ">Borrowed", ">Limit", ">Weight", ">Waiting"];
  return card("Tree", legend(METER_LEGEND.slice(0, 3)), table(columns, rows));
}

function overTime({ queues }) {
  const tells = (each) => each.budget || each.maxRunTime || (each.standing && (each.waiting || each.standing.pastBorrowed));
  if (!queues.some(tells)) return null;
  const rows = queues.map(({ name, depth, standing, whyItsTurn, budget, maxRunTime }) => [
    named({ name, depth, models: [] }),
    number(standing?.pastBorrowed),
    number(standing?.score),
    standing?.turn === 1 ? badge("next", "good") : whole(standing?.turn),
    whyItsTurn && sentence(whyItsTurn),
    budget ? spending(budget) : faint("none"),
    maxRunTime || faint("none"),
  ]);
  const columns = ["Queue", ">Past borrowing", ">Score", ">Turn", "Why", "Budget", ">Maximum run time"];
  return card("Turns and budgets", "Idle GPUs go first to the least score", table(columns, rows));
}

function policies({ queues }) {
  const rows = queues
    .filter((each) => each.policies || each.suspended)
    .map(({ name, suspended, whenIdle, whenReclaimed }) => [
      named({ name, depth: 0, models: [] }),
      whenIdle ? sentence(whenIdle) : faint("nothing happens"),
      sentence(whenReclaimed),
      suspended ? link(addressOf("", { queue: name, show: "suspended" }), badge(whole(suspended), "calm")) : whole(suspended),
    ]);
  const columns = ["Queue", "When idle", "When reclaimed", ">Suspended claims"];
  return rows.length > 0 && card("Suspension", "A suspended slice costs its queue nothing", table(columns, rows));
}

function spending({ gpuHours, spentGpuHours, period, renews, exhausted }) {
  return [
    h("p", `${number(spentGpuHours)} of ${number(gpuHours)} GPU hours a ${period} `, exhausted && badge("spent", "bad")),
    bar(Math.max(gpuHours, spentGpuHours), [[exhausted ? "idle" : "used", spentGpuHours]]),
    h("p.faint", `It renews ${expectedStart(renews)}`),
  ];
}

function named({ name, depth, models, problem }) {
  const quota = (each) => `${each.name}: ${number(each.guarantee)}${each.limit == null ? "" : `, up to ${number(each.limit)}`}`;
  return h(
    depth ? "div.branch.child" : "div.branch",
    { style: `--depth: ${depth}` },
    link(addressOf("queues", { queue: name }), h("strong", name)),
    models.length > 0 && h("p.faint", models.map(quota).join("; ")),
    problem && h("p.message.bad", problem),
  );
}

function waiting({ waiting, pending }) {
  if (pending == null) return null;
  if (!pending) return empty("Nothing waits", "A workload that cannot start appears here, with the reason.");
  const rows = waiting.map((each) => [
    each.queue ? link(addressOf("queues", { queue: each.queue }), each.queue) : faint(each.queue === "" ? "none" : UNKNOWN),
    whole(each.placeInLine),
    [
      link(workloadAddress(each.namespace, each.workload), h("strong", each.name)),
      h("p.faint", each.namespace, each.gang && `, a gang with ${count(each.pods, "pod")} waiting`),
    ],
    h("div.why", h("p", badge(each.reason, "warn"), " ", each.summary && sentence(each.summary)), h("p.faint", prose(each.message))),
    age((Date.now() - Date.parse(each.created)) / 1000),
    h(each.expectedStart ? "time" : "span.faint", { title: each.expectedStart }, expectedStart(each.expectedStart)),
  ]);
  const listed = waiting.length < pending ? `The first ${whole(waiting.length)} of ` : "";
  const columns = ["Queue", ">Place", "Workload", "Why", ">Age", ">Expected start"];
  return card("Waiting", listed + count(pending, "workload"), table(columns, rows));
}
