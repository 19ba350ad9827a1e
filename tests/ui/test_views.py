"""The figures that the map and the charts are drawn from."""

import msgspec
import pytest

from gpuslice.accounting.pages import DAY, HOUR, Figures, Page, Series
from gpuslice.commands.top.snapshot import Amount, Gpu, Node, Slice
from gpuslice.commands.ui.map_view import NODES_ON_A_PAGE, Filter, map_of
from gpuslice.commands.ui.usage_view import charts_of, rows_of
from gpuslice.commands.usage.history import History
from gpuslice.commands.usage.report import report
from gpuslice.commands.why.alike import group_alike
from gpuslice.commands.why.answer import Answer, State

GIB = 1 << 30
PARENTS = {"research": "", "vision": "research", "ocr": "vision", "speech": ""}


def held(namespace, pod, idle=0):
    memory, compute = Amount(guaranteed=10 * GIB, used=GIB), Amount(guaranteed=25, limit=100, used=5)
    names = {"namespace": namespace, "claim": f"{pod}-gpu", "request": "gpu", "pods": (pod,)}
    return Slice(**names, memory=memory, compute=compute, idle_seconds=idle)


def gpu(name, *slices, **fields):
    memory = Amount(guaranteed=10 * GIB * len(slices), limit=80 * GIB, used=GIB * len(slices))
    compute = Amount(guaranteed=25 * len(slices), limit=100, used=5 * len(slices))
    return Gpu(name=name, memory=memory, compute=compute, slices=slices, **{"product": "NVIDIA L4"} | fields)


def node(name, *gpus, plugin="ready"):
    return Node(name=name, plugin=plugin, agent="ready", gpus=gpus)


def drawn(nodes, parents=PARENTS, **wanted):
    """Each namespace has the queue of its name."""
    return map_of(nodes, Filter(**wanted), lambda node, each: each.namespace, parents, [])


NODES = [
    node("a", gpu("gpu-0", held("ocr", "train"), held("speech", "serve", idle=7200)), gpu("gpu-1")),
    node("ab", gpu("gpu-0", held("vision", "serve"), product="NVIDIA H100"), gpu("gpu-1", state="sick")),
    node("c", gpu("gpu-0"), plugin="down"),
]


@pytest.mark.parametrize(
    ("wanted", "shown"),
    [
        ({"search": "SERVE"}, ["ab gpu-0 vision", "a gpu-0 speech"]),
        ({"search": " h100  serve "}, ["ab gpu-0 vision"]),
        ({"search": "ocr/tr"}, ["a gpu-0 ocr"]),
        ({"search": ".*"}, []),
        ({"queue": "research"}, ["ab gpu-0 vision", "a gpu-0 ocr"]),
        ({"queue": "ocr"}, ["a gpu-0 ocr"]),
        ({"queue": "speech", "search": "train"}, []),
        ({"node": "a"}, ["a gpu-0 ocr speech", "a gpu-1"]),
        ({"show": "problems"}, ["ab gpu-1", "c gpu-0"]),
        ({"show": "idle"}, ["a gpu-0 speech"]),
        ({"show": "free"}, ["a gpu-1"]),
    ],
)
def test_a_filter_leaves_only_what_matches(wanted, shown):
    found = [(node, gpu) for node in drawn(NODES, **wanted).nodes for gpu in node.gpus]
    listed = [" ".join([node.name, gpu.name, *(each.queue for each in gpu.slices)]) for node, gpu in found]
    assert sorted(listed) == sorted(shown)


def test_the_totals_of_a_queue_leave_out_its_neighbours_on_the_same_gpu():
    found = drawn(NODES, queue="ocr")
    assert found.memory == Amount(guaranteed=10 * GIB, limit=80 * GIB, used=GIB)
    assert (found.slices, found.nodes[0].gpus[0].other_slices) == (1, 1)


def test_queues_that_are_each_others_parents_can_be_chosen():
    assert drawn(NODES, {"ocr": "vision", "vision": "ocr"}, queue="ocr").slices == 2


def test_a_large_cluster_is_sent_a_page_at_a_time_with_problems_first_and_whole_totals():
    full = [gpu(f"gpu-{index}", *(held("ocr", f"pod-{each}") for each in range(4))) for index in range(8)]
    nodes = [node(f"n{index}", *full, plugin="down" if index == 499 else "ready") for index in range(500)]
    first, last = drawn(nodes, page=-1), drawn(nodes, page=999)
    assert (first.slices, first.problems, len(first.cells)) == (16_000, {"plugin down": 1}, 500)
    assert (len(first.nodes), first.nodes[0].name) == (NODES_ON_A_PAGE, "n499")
    assert (last.page, last.nodes[-1].name) == (last.pages, "n498")
    assert len(msgspec.json.encode(first)) < 300_000


def page(period, start, **hours):
    rows = {
        Series(queue, "team", f"job/{queue}", "L4"): Figures(held=n * HOUR, measured=HOUR, idle=HOUR // n)
        for queue, n in hours.items()
    }
    return Page(period=period, start=start, through=start).with_rows(rows)


def test_the_bars_add_up_to_the_commands_rows_and_a_day_with_nothing_has_its_place():
    many = {f"q{index}": index for index in range(1, 11)}
    pages = [page("hour", 22 * HOUR, q1=1), page("hour", 23 * HOUR, q10=2), page("day", 2 * DAY, **many)]
    charts = charts_of(History(22 * HOUR, 2 * DAY + HOUR, pages), "queue", "", hourly=False)
    assert charts.rows == report(pages, "queue", "", ()).rows
    assert [(bar.start, sum(bar.held)) for bar in charts.bars] == [(0, 3), (DAY, 0), (2 * DAY, 55)]
    assert (charts.charted[0], charts.bars[0].held[0], charts.bars[0].held[-1]) == ("q10", 2, 1)
    assert charts.most_idle[0].name == "team/job/q1"


def test_a_workloads_history_has_no_other_workload():
    assert [each.workload for each in rows_of(page("day", 0, a=1, ab=1), "job/a").series] == ["job/a"]


def test_a_gangs_members_get_one_explanation_though_it_names_one_of_them():
    told = {
        "state": State.WAITING,
        "reason": "NoRoom",
        "summary": "no room",
        "message": "Pod t/rank-x does not fit.",
    }
    assert len(group_alike([Answer(pod=name, **told) for name in ("rank-w", "rank-x")])) == 1
