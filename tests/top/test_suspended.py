"""Suspended slices in `top` and on the page's map."""

import pytest

from gpuslice.api.usage import NodeUsage
from gpuslice.commands.top.layout import Layout, is_free, with_own_totals
from gpuslice.commands.top.snapshot import Suspended
from gpuslice.commands.ui.map_view import Filter, map_of
from tests.diagnosis.objects import SUSPENDED_AT, grant_status, suspended, with_grant
from tests.top.test_map import GIB, claim, node, text, use

LAYOUT = Layout(80, clock=lambda: SUSPENDED_AT + 7300)
ASLEEP = with_grant(claim("ml/asleep", 20, 10), suspended())
STALE_USE = NodeUsage(gpus={}, slices=(use("ml/asleep", 18, 0, idle=9000),))


def test_a_suspended_slice_is_shown_apart_and_is_neither_overbooking_nor_waste():
    shown = node([ASLEEP, claim("ml/busy", 70, 50)], used=STALE_USE)
    gpu = shown.gpus[0]
    assert (gpu.memory.guaranteed, gpu.compute.guaranteed) == (70 * GIB, 50)
    assert gpu.suspended == Suspended(slices=1, memory=20 * GIB, gpus=0.25)
    heading, body = text(LAYOUT.heading([shown], "")), text(LAYOUT.body(shown))
    assert "idle" not in heading[0] and heading[3] == "saved   0.25 GPUs and 20 GiB, by 1 suspended slice"
    assert "ml/busy" in body[2] and body[3].endswith("  suspended 2h (Idle), 20Gi")


def test_a_gpu_that_a_suspended_slice_may_take_back_is_not_free():
    for shown in (node([ASLEEP], used=None), node([ASLEEP], used=None, namespace="other")):
        assert shown.gpus[0].memory.guaranteed == 0 and not is_free(shown.gpus[0])


def test_a_teams_own_totals_leave_out_what_is_suspended():
    shown = with_own_totals(node([ASLEEP], used=None, namespace="ml", all_claims=False))
    assert shown.gpus[0].memory.guaranteed == 0


@pytest.mark.parametrize(
    ("status", "remark"),
    [
        (grant_status(grant={"borrows": True}), "lent room"),
        (grant_status("Idle"), "suspend…"),
        (grant_status(before="Idle", suspended=True), "resuming"),
        (grant_status("Idle", answer="NotIdle"), "%"),
        (grant_status("Idle", answer="Suspended"), "%"),  # Its node has resumed it by itself.
    ],
)
def test_a_slice_counts_until_its_room_is_certain_to_be_free(status, remark):
    shown = node([with_grant(ASLEEP, status)], used=None)
    assert shown.gpus[0].memory.guaranteed == 20 * GIB and text(LAYOUT.body(shown))[2].endswith(remark)


@pytest.mark.parametrize("detail", ["node", "gpu", "slice"])
def test_the_longest_words_keep_to_the_width(detail):
    waits = suspended("TakingTurns", waiting_since=1e300)
    claims = [with_grant(claim(f"ml/{'p' * 60}{n}", 20, 1), waits) for n in range(12)]
    lines = text(Layout(80, detail, clock=lambda: SUSPENDED_AT + 7000).body(node(claims, used=None)))
    assert max(map(len, lines)) <= 80 and any("suspended" in line for line in lines)


def test_the_map_can_show_only_suspended_slices_and_sums_those_of_the_chosen_queue():
    nodes = [node([ASLEEP, claim("ml/busy", 40, 50), with_grant(claim("web/n", 20, 10), suspended())])]

    def drawn(**wanted):
        return map_of(nodes, Filter(**wanted), lambda _, each: each.namespace, {}, [])

    assert (drawn(show="suspended").slices, drawn().suspended.gpus, drawn(queue="ml").suspended.gpus) == (
        2,
        0.5,
        0.25,
    )
    assert drawn(queue="ml").memory.guaranteed == 40 * GIB
