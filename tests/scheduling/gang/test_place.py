"""Each case holds one rule of `place_gang`."""

from unittest.mock import patch

import numpy as np
import pytest

from gpuslice.scheduling.cluster.nodes import NodeReason
from gpuslice.scheduling.gang.attempt import PlacementAttempt
from gpuslice.scheduling.gang.capacity import MAX_MEMBERS
from gpuslice.scheduling.gang.place import place_gang
from gpuslice.scheduling.gang.reading import MAX_GROUPS
from gpuslice.scheduling.outcomes import InvalidReason, NoFit, NoFitReason, WarningReason
from gpuslice.scheduling.placement.device_filters import PlacementHints
from tests.scheduling.builders import (
    NICS,
    ask,
    claim,
    device,
    gpu,
    gpus,
    node,
    resource_slice,
    results,
    where,
)
from tests.scheduling.gang.builders import (
    PORT,
    RACK,
    World,
    affinity,
    gang,
    gpus_of,
    member,
    members,
    nodes_of,
)

H100 = where('productName == "H100"')


def placed(world, *all_members, **options):
    before = world.snapshot()
    outcome = place_gang(world.cluster, gang(*all_members, **options))
    assert world.snapshot() == before
    return outcome


def reasons(outcome):
    return {each.reason for each in outcome.reasons}


def devices_on(world, name):
    return world.cluster.devices.row == world.cluster.nodes.find(name)


def test_a_single_pod_skips_the_gang_search():
    world, lone = World(a=2), member()
    with patch("gpuslice.scheduling.gang.place.read_gang", side_effect=AssertionError):
        assert nodes_of(placed(world, lone)) == {"a": 1}


@pytest.mark.parametrize(
    ("sizes", "count", "expected"),
    [
        pytest.param({"a": 8, "b": 4, "c": 2}, 3, {"b": 3}, id="the fullest node that holds them all"),
        pytest.param({"a": 4, "b": 8, "c": 2, "d": 8}, 10, {"b": 8, "c": 2}, id="whole nodes, then the rest"),
    ],
)
def test_a_gang_goes_on_the_fewest_nodes(sizes, count, expected):
    assert nodes_of(placed(World(**sizes), *members(count))) == expected


@pytest.mark.parametrize(
    ("sizes", "count", "expected"),
    [
        pytest.param(
            {"a1": 8, "b1": 8, "c1": 4, "c2": 4, "c3": 4}, 12, "c1 c2 c3", id="one domain if it can"
        ),
        pytest.param({"a1": 4, "a2": 4, "a3": 4, "b1": 4, "b2": 4}, 8, "b1 b2", id="the tightest domain"),
        pytest.param({"a1": 4, "a2": 4, "b1": 8, "b2": 8}, 8, "b1", id="fewer nodes before a tighter domain"),
        pytest.param({"a1": 4, "b1": 4, "c1": 3, "c2": 3, "d1": 2}, 8, "c1 c2 d1", id="else the fewest"),
    ],
)
def test_a_gang_goes_in_the_fewest_topology_domains(sizes, count, expected):
    assert sorted(nodes_of(placed(World(**sizes), *members(count), topology=(RACK,)))) == expected.split()


def test_nodes_without_the_label_are_not_near_each_other():
    world = World(resource_slice(gpus(4), "x"), resource_slice(gpus(4), "y"), a1=3, a2=3, a3=3)
    assert set(nodes_of(placed(world, *members(8), topology=(RACK,)))) == {"a1", "a2", "a3"}


def test_slices_get_different_gpus_and_no_quota_is_blamed():
    world = World(a=2)
    one, other = placed(world, *members(2, gi=10))
    assert gpus_of(one).isdisjoint(gpus_of(other))
    outcome = placed(world, *members(3, gi=10))
    assert outcome.message.startswith("2 of 3 members of its gang fit. Pod team/pod-")
    assert "2 given to other members of its gang" in outcome.message
    assert NoFitReason.BARRED not in reasons(outcome)


def test_a_member_s_slices_share_a_gpu_only_if_the_gang_needs_that():
    assert [len(gpus_of(each)) for each in placed(World(a=4), *members(2, 2, 10))] == [2, 2]
    pair = members(2, 2, 10)
    pair[1] = member(claims=[claim(ask(count=2, memory="10Gi"), name="second")])
    _, second = placed(World(a=2), *pair)
    (warning,) = second.warnings
    assert warning.reason is WarningReason.SLICES_SHARE_GPU
    assert "team/second" in warning.message


def test_a_late_member_stays_near_the_others_and_off_their_gpus():
    world = World(a1=1, b1=2, b2=4)
    beside = world.run("gang", "b1:0", gi=10)
    (late,) = placed(world, member(gi=10), scheduled=(beside,), topology=(RACK,))
    assert gpus_of(late) == {("b1", "gpu-1")}
    world.run("other", "b1:1")
    assert nodes_of(placed(world, member(gi=10), scheduled=(beside,), topology=(RACK,))) == {"b2": 1}


def test_a_launcher_goes_with_the_workers_but_leaves_them_their_cpu():
    world = World(a=0, b=4, cpu=16)
    assert nodes_of(placed(world, member(0, cpu=4), *members(4, cpu=3))) == {"b": 5}
    assert nodes_of(placed(world, member(0, cpu=4), *members(4, cpu=4))) == {"a": 1, "b": 4}


def test_workers_make_way_for_a_launcher_that_needs_a_whole_node():
    world = World(node("big", cpu="64"), resource_slice(gpus(4), "big"), a=2, b=2, cpu=8)
    assert nodes_of(placed(world, member(0, cpu=64), *members(4, cpu=1))) == {"big": 1, "a": 2, "b": 2}


def test_a_gang_that_fails_on_its_launcher_says_so():
    outcome = placed(World(a=4, cpu=16), *members(4, cpu=4), member(0, cpu=1))
    assert outcome.message.startswith("4 of 5 members")
    assert NodeReason.INSUFFICIENT.name in reasons(outcome)


def test_a_gang_that_fails_on_its_last_member_leaves_nothing_behind_and_fits_once_there_is_room():
    world = World(a=4, b=4)
    last_gpu, eight = world.run("other", "b:3"), members(8)
    assert placed(world, *eight).message.startswith("7 of 8 members")
    assert isinstance(placed(world, *eight), NoFit), "the first attempt leaves nothing behind"
    world.leave(last_gpu)
    world.audit(gang(*eight), placed(world, *eight))


def test_unlike_members_still_go_on_one_node():
    assert nodes_of(placed(World(a=1, b=7, c=8), member(cpu=4), *members(7, cpu=1))) == {"c": 8}


def test_members_with_the_least_choice_are_placed_first():
    world = World(resource_slice(gpus(2, productName="H100"), "h"), a=4)
    outcome = placed(world, *members(2), *members(2, select=[H100]))
    assert [each.node for each in outcome] == ["a", "a", "h", "h"]


@pytest.mark.parametrize(
    ("sizes", "counts"), [({"a": 4, "b": 5}, [3, 2, 2, 2]), ({"a": 7, "b": 7}, [3, 3, 2, 2, 2, 2])]
)
def test_other_orders_are_tried_if_the_first_does_not_fit(sizes, counts):
    world, asked = World(**sizes), gang(*map(member, counts))
    world.audit(asked, place_gang(world.cluster, asked))


def test_a_shared_claim_is_allocated_once_on_a_node_with_room_for_all_who_share_it():
    world, shared = World(a=1, b=4, cpu=8), claim(ask())
    world.run("other", "a:", cpu=2)
    first, second = placed(world, *members(2, cpu=4, claims=[shared]))
    assert (first.node, second.node) == ("b", "b")
    assert (list(first.allocations), second.allocations) == ([shared.metadata.uid], {})
    assert isinstance(placed(world, *members(3, cpu=4, claims=[shared])), NoFit)


def test_those_who_share_a_claim_have_room_for_their_own_claims_too():
    shared = claim(ask(memory="10Gi"))
    outcome = placed(World(a=2, b=3), *(member(claims=[shared, claim(ask(memory="10Gi"))]) for _ in range(2)))
    assert nodes_of(outcome) == {"b": 2}
    assert gpus_of(outcome[0]).isdisjoint(gpus_of(outcome[1]))


def test_a_shared_claim_on_a_network_device_ties_members_to_the_nodes_that_reach_it():
    term = {"matchExpressions": [{"key": RACK, "operator": "In", "values": ["b"]}]}
    reach = {"nodeSelector": {"nodeSelectorTerms": [term]}}
    world = World(resource_slice([device("link")], None, driver=NICS, pool="net", **reach), a=8, b1=2, b2=2)
    link = claim(ask(of="nic"))
    outcome = placed(world, *(member(claims=[link, claim(ask())]) for _ in range(4)))
    assert nodes_of(outcome) == {"b1": 2, "b2": 2}
    assert [link.metadata.uid in each.allocations for each in outcome] == [True, False, False, False]
    outcome = placed(world, *(member(claims=[link, claim(ask())]) for _ in range(5)))
    assert NoFitReason.ELSEWHERE in reasons(outcome)


def test_each_member_gets_a_nic_of_its_own():
    nics = [resource_slice([device("nic-0"), device("nic-1")], name, driver=NICS) for name in "ab"]
    outcome = placed(
        World(*nics, a=4, b=4), *(member(claims=[claim(ask(), ask(of="nic"))]) for _ in range(4))
    )
    assert len({(each.pool, each.device) for one in outcome for each in results(one)}) == 8


def test_a_node_that_takes_fewer_than_it_seemed_to_costs_no_fit():
    def linked(name, *groups):
        return resource_slice([gpu(n, nvlinkGroup=group) for n, group in enumerate(groups)], name)

    world, rule = (
        World(linked("a", *"xxxy"), linked("b", *"xx")),
        {"matchAttribute": "gpuslice.dev/nvlinkGroup"},
    )
    pair = [member(claims=[claim(ask(count=2), constraints=[rule])]) for _ in range(2)]
    assert nodes_of(placed(world, *pair)) == {"a": 1, "b": 1}


def test_each_node_s_own_nvlink_groups_are_heeded():
    groups = {"a": "xxyy", "b": "xyxy", "c": "xyyx"}
    world = World(
        *(resource_slice([gpu(n, nvlinkGroup=g) for n, g in enumerate(groups[k])], k) for k in groups)
    )
    for each in placed(world, *members(6, 2)):
        assert len({groups[name][int(index[4:])] for name, index in gpus_of(each)}) == 1


def test_an_allocated_claim_ties_its_member_and_draws_the_rest():
    world = World(a=1, b=4)
    (held,) = world.run("earlier", "b:0", gi=10).claims
    first, second = placed(world, member(claims=[held]), member(gi=10))
    assert (first.node, first.allocations, second.node) == ("b", {}, "b")
    assert ("b", "gpu-0") not in gpus_of(second)


def test_members_keep_their_node_names_and_are_not_counted_twice():
    world = World(a=2, b=2, cpu=8)
    bound, assumed = member(cpu=4, nodeName="b"), member(cpu=4)
    world.cluster.nodes.set_pod(bound.pod, "b")
    world.cluster.nodes.set_pod(assumed.pod, "b")
    assert nodes_of(placed(world, assumed, bound)) == {"b": 2}
    assert [each.node for each in placed(world, member(nodeName="a"), bound)] == ["a", "b"]


def test_members_with_different_node_names_are_one_group():
    with patch("gpuslice.scheduling.gang.reading.MAX_GROUPS", 1):
        assert len(nodes_of(placed(World(a=1, b=1), member(nodeName="a"), member(nodeName="b")))) == 2


def test_no_member_goes_on_a_node_that_it_excludes():
    assert [
        each.node
        for each in placed(World(a=2, b=4), member(excluded_nodes=["a"]), member(excluded_nodes=["b"]))
    ] == [
        "b",
        "a",
    ]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (PORT, NodeReason.PORT_TAKEN),
        ({"affinity": affinity("podAntiAffinity", "host", job="x")}, NodeReason.ANTI_AFFINITY),
    ],
)
def test_members_that_exclude_each_other_get_a_node_each_in_one_domain(spec, reason):
    world = World(a1=2, b1=4, b2=4)
    outcome = placed(world, *members(2, labels={"job": "x"}, **spec), topology=(RACK,))
    assert nodes_of(outcome) == {"b1": 1, "b2": 1}
    assert reason.name in reasons(placed(world, *members(4, labels={"job": "x"}, **spec)))


def test_one_member_s_anti_affinity_holds_for_the_others():
    launcher = member(0, affinity=affinity("podAntiAffinity", "host", role="worker"))
    outcome = placed(World(a=2, b=0), launcher, *members(2, labels={"role": "worker"}))
    assert [each.node for each in outcome] == ["b", "a", "a"]


def test_members_with_affinity_to_each_other_start_in_a_domain_that_holds_them_all():
    together = members(6, labels={"job": "x"}, affinity=affinity("podAffinity", RACK, job="x"))
    assert nodes_of(placed(World(a1=4, b1=3, b2=3), *together)) == {"b1": 3, "b2": 3}


def test_workers_with_affinity_to_their_launcher_follow_it():
    workers = members(2, affinity=affinity("podAffinity", "host", role="launcher"))
    assert nodes_of(placed(World(a=0, b=2), *workers, member(0, labels={"role": "launcher"}))) == {"b": 3}


def test_spread_constraints_hold_among_members():
    rule = {"maxSkew": 1, "topologyKey": RACK, "whenUnsatisfiable": "DoNotSchedule"}
    rule["labelSelector"] = {"matchLabels": {"job": "x"}}
    spread = members(6, labels={"job": "x"}, topologySpreadConstraints=[rule])
    assert nodes_of(placed(World(a=8, b=8), *spread)) == {"a": 3, "b": 3}


def test_placement_hints_hold_for_a_gang():
    world = World(a=2, b=4)
    assert nodes_of(placed(world, *members(2), hints=PlacementHints(preferred=devices_on(world, "b")))) == {
        "b": 2
    }
    assert nodes_of(placed(world, *members(2), hints=PlacementHints(excluded=devices_on(world, "a")))) == {
        "b": 2
    }
    assert NoFitReason.BARRED in reasons(
        placed(world, *members(3), hints=PlacementHints(excluded=devices_on(world, "b")))
    )
    last = np.zeros_like(devices_on(world, "a"))
    last[world.cluster.devices.entry(("gpuslice.dev", "b", "gpu-3")).index] = True
    assert ("b", "gpu-3") in gpus_of(placed(world, *members(2), hints=PlacementHints(preferred=last))[0])


def test_a_message_fits_an_event():
    wordy = [claim(*[ask(where(f'uuid == "{"x" * 200}"'))] * 4, name="n" * 250)]
    assert len(placed(World(a=2), member(), member(claims=wordy)).message.encode()) < 1000


def test_an_empty_cluster_has_no_room():
    assert placed(World(), *members(2)).message.endswith("There are no nodes.")


def test_one_invalid_member_makes_the_gang_invalid():
    assert (
        placed(World(a=2), member(), member(claims=[claim(ask(of="nil"))])).reason
        is InvalidReason.UNKNOWN_CLASS
    )
    assert (
        placed(World(a=2), member(), member(select=[where("nil == 1")])).reason is InvalidReason.BAD_SELECTOR
    )


def test_absurd_gangs_are_refused():
    world, one = World(a=2), member(0)
    assert placed(world, *[one] * (MAX_MEMBERS + 1)).reason is InvalidReason.BAD_GANG
    different = [member(0, cpu=f"{n}m") for n in range(MAX_GROUPS + 1)]
    assert "types of member" in placed(world, *different).message


def test_selectors_are_bounded_over_the_whole_gang():
    numbers = list(range(30))
    loops = f"{numbers}.all(x, {numbers}.all(y, x + y >= -%d))"
    with patch("gpuslice.scheduling.cluster.selectors.MAX_STEPS", 60_000):
        assert nodes_of(placed(World(a=40), *members(40, select=[loops % 1])))
        costly = [member(select=[loops % n]) for n in range(2, 42)]
        assert placed(World(a=40), *costly).reason is InvalidReason.TOO_COSTLY


def test_the_cache_is_restored_after_an_exception():
    world, assumed = World(a=2), member(cpu=1)
    world.cluster.nodes.set_pod(assumed.pod, "a")
    before, other = world.snapshot(), member(cpu=2)
    with patch.object(PlacementAttempt, "_mark", side_effect=KeyError), pytest.raises(KeyError):
        place_gang(world.cluster, gang(assumed, other))
    assert world.snapshot() == before
