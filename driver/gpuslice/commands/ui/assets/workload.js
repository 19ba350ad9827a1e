// One workload's page: what its pods are doing and why, and what it has used.

import { addressOf, currentQuery, workloadAddress } from "./address.js";
import { advicePanel } from "./advice.js";
import { h } from "./dom.js";
import { UNKNOWN, count, expectedStart, gibibytes, number, sentence, whole } from "./format.js";
import { Panel } from "./panel.js";
import { METER_LEGEND, badge, card, empty, faint, heading, legend, link, meter, notes, prose, subheading, table } from "./parts.js";
import { isSuspended, sliceState, suspension } from "./suspension.js";
import { covered, drawUse, spanMenu, totals, useChart } from "./usage.js";

const tone = (answer) => (answer.ok ? "good" : ["waiting", "starting"].includes(answer.state) || answer.devices.some((each) => each.suspension) ? "warn" : "bad");

export function workloadView(namespace, kind, name) {
  const workload = `${kind}/${name}`;
  let recordedAs = workload;
  const past = new Panel({
    source: () => addressOf("api/usage", { ...currentQuery(), namespace, workload: recordedAs }),
    seconds: 30,
    head: (usage) => subheading(`Usage of ${recordedAs}`, covered(usage), spanMenu()),
    body: (usage) => [
      notes(usage.notes),
      usage.rows.length ? [totals(usage), usage.total.heldGpuHours > 0 && useChart(usage)] : empty("Nothing is recorded for this time", "Hours show here within a minute of a pod's start."),
    ],
    after: drawUse,
  });
  const advice = advicePanel(() => ({ namespace, workload: recordedAs }));
  const present = new Panel({
    source: () => addressOf("api/workload", { namespace, workload }),
    seconds: 5,
    head: (page) => head(namespace, workload, page),
    body: (page) => body(namespace, page),
    after: (page) => {
      if (page && !page.absent && page.recordedAs !== recordedAs) {
        recordedAs = page.recordedAs;
        past.start();
        advice.start();
      }
    },
  });
  return { title: workload, panels: [present, past, advice] };
}

function head(namespace, workload, page) {
  const owner = page && page.recordedAs !== workload && [", part of ", link(workloadAddress(namespace, page.recordedAs), page.recordedAs)];
  const states = Object.entries(page?.states ?? {}).map(([state, many]) => `${count(many, "pod")} ${state}`);
  return heading(workload, [`In namespace ${namespace}`, owner, ". ", states.length > 0 && `${states.join(", ")}.`]);
}

function body(namespace, page) {
  if (page.absent) return empty("There are no pods to show", prose(sentence(page.absent)));
  const all = Object.values(page.states).reduce((sum, each) => sum + each, 0);
  const listed = all > page.pods.length && h("p.more.faint", `These are the first ${page.pods.length} of ${whole(all)} pods.`);
  const columns = ["Pod", "State", "Node", "GPU", "Memory, GiB", "Time"];
  const rows = page.pods.flatMap((each) => podRows(namespace, each));
  return [page.groups.map(explanation), all > 0 && card("Pods", legend(METER_LEGEND.slice(0, 3)), table(columns, rows), listed)];
}

function explanation({ answer, pods }) {
  const { queue, placeInLine } = answer;
  const inQueue = queue && [
    link(addressOf("queues", { queue: queue.name }), queue.name),
    faint(` holds ${number(queue.used)} GPUs, and is guaranteed ${number(queue.guarantee)}`),
  ];
  const facts = [
    ["Cause", answer.message && prose(answer.message)],
    ["Fix", answer.mend && prose(answer.mend)],
    ["Place", placeInLine && `${placeInLine} in its queue`],
    ["Expected start", placeInLine && expectedStart(answer.expectedStart)],
    ["Queue", inQueue],
    ...answer.notes.map((each) => ["Note", prose(sentence(each))]),
  ].filter(([, value]) => value);
  const subject = answer.pod && `${answer.pod}${pods > 1 ? `, and ${whole(pods - 1)} more like it` : ""}`;
  return h(
    "section.card",
    h("header", h("h2", badge(answer.reason, tone(answer)), " ", prose(sentence(answer.summary))), faint(subject)),
    facts.length > 0 && h("dl", facts.map(([label, value]) => [h("dt", label), h("dd", value)])),
  );
}

function podRows(namespace, pod) {
  const own = [
    link(workloadAddress(namespace, `pod/${pod.pod}`), pod.pod),
    badge(pod.state, tone(pod)),
    pod.node ? link(addressOf("", { node: pod.node }), pod.node) : faint(UNKNOWN),
  ];
  const amount = (used, guaranteed, scale, write, unit) =>
    h("span.amount", meter({ used, guaranteed }, scale), h("span.figures", `${write(used)} `, faint(`/ ${write(guaranteed)}${unit}`)));
  const devices = pod.devices.map((each) => [
    [each.device, " ", faint(each.product), " ", sliceState(each)],
    isSuspended(each) ? suspension(each.suspension, each.memory) : amount(each.memoryUsed, each.memory, each.memory, gibibytes, ""),
    !isSuspended(each) && amount(each.computeUsed, each.compute, 100, whole, "%"),
  ]);
  if (!devices.length) return [[...own, faint(UNKNOWN), "", ""]];
  return devices.map((cells, index) => [...(index ? ["", "", ""] : own), ...cells]);
}
