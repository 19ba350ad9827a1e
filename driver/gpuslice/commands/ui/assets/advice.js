// What should be smaller or larger, for the usage view and for a workload's page.

import { addressOf, workloadAddress } from "./address.js";
import { h } from "./dom.js";
import { UNKNOWN, age, count, number, sentence, whole } from "./format.js";
import { Panel } from "./panel.js";
import { badge, card, link, prose, subheading, table } from "./parts.js";

/** `whose()` gives the namespace and the workload, each of which may be left out for all. */
export function advicePanel(whose) {
  return new Panel({
    source: () => addressOf("api/advice", whose()),
    seconds: 120,
    head: () => subheading("Advice", prose("From the last 7 days. `gpuslice advise --apply` resizes running slices.")),
    body,
  });
}

function body({ rows, allRows, freedGpus, notes }) {
  const remarks = notes.map((each) => h("p.more.faint", prose(sentence(each))));
  if (!rows.length) return card("There is no advice", "", remarks);
  const cells = rows.map((row) => [
    [link(workloadAddress(row.namespace, row.workload), h("strong", row.workload)), h("p.faint", row.namespace)],
    [h("p", row.has), h("p.faint", row.slices ? count(row.slices, "slice") : "It has ended")],
    h(
      "div.why",
      h("p", badge(row.action, row.action === "shrink" ? "good" : "warn"), " ", row.shouldHave && h("strong", `to ${row.shouldHave}`)),
      [row.reasons.join(" "), ...row.steps].map((each) => h("p.faint", prose(each))),
    ),
    row.slices ? number(row.freedGpus) : UNKNOWN,
    age(row.measuredSeconds),
  ]);
  const listed = allRows > rows.length && `The first ${rows.length} of ${whole(allRows)}`;
  const gain = `, which would ${freedGpus < 0 ? "take" : "free"} ${number(Math.abs(freedGpus))} GPUs`;
  const title = count(allRows, "suggestion") + (freedGpus ? gain : "");
  return card(title, listed, table(["Workload", "Has", "Advice", ">GPUs freed", ">History"], cells), remarks);
}
