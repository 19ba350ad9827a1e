"""Each case holds one rule of placing a gang by topology levels."""

import json
import random

import pytest
from msgspec.structs import replace

from gpuslice.api.errors import BadInput
from gpuslice.api.meta import OwnerReference
from gpuslice.api.topology import HOSTNAME, read_levels
from gpuslice.scheduling.gang.groups import GangMember
from gpuslice.scheduling.gang.place import place_gang
from gpuslice.scheduling.outcomes import InvalidReason, NoFitReason, WarningReason
from gpuslice.scheduling.preemption.victims import plan_preemption
from tests.scheduling.builders import ask, claim, gpu, node, resource_slice
from tests.scheduling.gang.builders import RACK, affinity, keys, member
from tests.scheduling.gang.racks import (
    BLOCK,
    Racks,
    asking,
    domains,
    kueue,
    labels_of,
    preferred,
    ranks,
    required,
)

IN_A_RACK = required(RACK)


def edited(each, **metadata):
    return GangMember(replace(each.pod, metadata=replace(each.pod.metadata, **metadata)), each.claims)


def owned(each, kind, name, **labels):
    owner = OwnerReference(kind=kind, name=name, uid=name, controller=True)
    return edited(each, owner_references=(owner,), labels=labels)


def running(world, *members, on):
    """Starts these members, one on each of these nodes."""
    pins = zip(members, on.split(), strict=True)
    pinned = [
        GangMember(replace(e.pod, spec=replace(e.pod.spec, node_selector={HOSTNAME: name})), e.claims)
        for e, name in pins
    ]
    return tuple(world.start(asking(each), key=each.pod.key) for each in pinned)


# With no annotation


def test_the_narrowest_level_that_will_do_comes_before_the_tightest_block():
    world = Racks(aa1=2, ab1=2, ba1=2, ba2=2, bb1=2, bc1=2)
    assert domains(world.place(*ranks(4, {}))) == {"ba"}
    assert domains(world.place(*ranks(6, {})), 1) == {"b"}


def test_consecutive_ranks_share_a_node_and_then_a_rack_in_whatever_order_they_came():
    world, members = Racks(aa1=2, ab1=2, ba1=2, aa2=2, ab2=1, aa3=1), ranks(10, {})
    shuffled = random.Random(1).sample(members, len(members))
    nodes = dict(zip(shuffled, world.place(*shuffled), strict=True))
    assert " ".join(nodes[each] for each in members) == "aa1 aa1 aa2 aa2 aa3 ab1 ab1 ab2 ba1 ba1"


def test_the_first_workers_share_a_node_with_a_leader_of_another_template():
    leader, workers = ranks(1, {}, cpu=2), ranks(7, {}, first=1, cpu=1)
    nodes = Racks(aa1=4, aa2=4).place(*leader, *workers)
    assert [len(set(nodes[:4])), len(set(nodes[4:]))] == [1, 1]


def test_an_unconstrained_gang_ignores_the_levels():
    world = Racks(aa1=2, aa2=2, aa3=2, ba1=3, ca1=3)
    assert domains(world.place(*ranks(6, {}))) == {"aa"}
    assert domains(world.place(*ranks(6, kueue(unconstrained_topology="true")))) == {"ba", "ca"}


# A required level


@pytest.mark.parametrize("annotations", [IN_A_RACK, preferred(RACK), kueue(required_topology=RACK)])
def test_the_tightest_domain_that_fits_is_taken(annotations):
    world = Racks(aa1=8, aa2=8, ab1=2, ab2=3, ac1=3, ba1=3, ba2=3)
    assert domains(world.place(*ranks(4, annotations))) == {"ab"}


def test_of_equal_racks_that_in_the_tightest_block_is_taken():
    assert domains(Racks(aa1=2, ab1=2, ba1=2, ca1=2, cb1=2).place(*ranks(2, IN_A_RACK))) == {"ba"}


def test_the_pods_own_preference_comes_before_tightness():
    term = {
        "weight": 1,
        "preference": {"matchExpressions": [{"key": BLOCK, "operator": "In", "values": ["b"]}]},
    }
    likes = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
    assert domains(Racks(aa1=2, ba1=8).place(*ranks(2, IN_A_RACK, affinity=likes))) == {"ba"}


@pytest.mark.parametrize(("more", "rack"), [(0, "aa"), (2, "ab"), (99, "ac")])
def test_room_for_members_that_are_to_follow_comes_before_tightness(more, rack):
    assert domains(Racks(aa1=2, ab1=4, ac1=8).place(*ranks(2, IN_A_RACK), more_members=more)) == {rack}


def test_a_leader_without_a_gpu_that_starts_first_goes_where_its_workers_are_likeliest_to_fit():
    world = Racks(aa1=0, ab1=2, ac1=8, ad1=4)
    world.run("others", "ac1:0,1,2,3,4,5,6,7", "ad1:0,1,2")
    assert world.place(*ranks(1, IN_A_RACK, 0), more_members=2) == ["ab1"]
    assert world.place(*ranks(1, IN_A_RACK, 0), more_members=3) == ["ad1"]


def test_racks_of_one_name_in_two_blocks_are_two_racks():
    outcome = Racks(aa1=2, ba1=2).place(*ranks(4, IN_A_RACK))
    assert outcome.reason is InvalidReason.NO_DOMAIN
    assert f"within one {RACK}, and none would have room for more than 2 of its 4 members" in outcome.message


@pytest.mark.parametrize("name", ["a_1", "_a1"])
def test_a_node_that_lacks_the_label_or_one_above_it_is_in_no_domain(name):
    world = Racks(**{name: 2})
    assert (
        f"no node that it may use has the labels {BLOCK}, {RACK}" in world.place(*ranks(2, IN_A_RACK)).message
    )
    assert world.place(*ranks(2, preferred(RACK))) == [name] * 2


def test_a_node_is_a_level_with_no_list_and_no_label():
    world = Racks(__1=2, __2=3, __3=2)
    assert world.place(*ranks(3, required(HOSTNAME)), topology=()) == ["__2"] * 3
    assert world.place(*ranks(4, required(HOSTNAME)), topology=()).reason is InvalidReason.NO_DOMAIN


def test_a_gang_that_lacks_only_a_domain_is_told_so_and_one_that_lacks_gpus_is_not():
    world = Racks(aa1=2, ab1=2)
    world.run("others", "aa1:0", "ab1:0")
    outcome = world.place(*ranks(2, IN_A_RACK))
    assert outcome.reasons[0].reason == NoFitReason.TOPOLOGY
    assert outcome.message.endswith("none has room for more than 1 of its 2 members.")
    world.run("more", "aa1:1")
    assert NoFitReason.TOPOLOGY not in {each.reason for each in world.place(*ranks(2, IN_A_RACK)).reasons}


def test_a_launcher_is_held_to_the_level_only_if_it_names_one():
    world, workers = Racks(aa1=2, __1=0, cpu=8), ranks(2, IN_A_RACK, cpu=4)
    assert world.place(*ranks(1, {}, 0, cpu=1), *workers) == ["__1", "aa1", "aa1"]
    assert world.place(*ranks(1, IN_A_RACK, 0, cpu=1), *workers).reason is InvalidReason.NO_DOMAIN


def test_a_member_with_a_gpu_is_held_to_the_level_that_the_others_name():
    world = Racks(aa1=2, ab1=1, ba1=2, ba2=2)
    assert domains(world.place(*ranks(1, {}, cpu=1), *ranks(2, IN_A_RACK))) == {"ba"}


def test_a_member_that_is_tied_to_a_node_draws_the_others_to_its_domain():
    world, (tied,) = Racks(aa1=2, ab1=4, ab2=4), ranks(1, IN_A_RACK, nodeSelector={HOSTNAME: "ab2"})
    assert domains(world.place(tied, *ranks(1, IN_A_RACK))) == {"ab"}
    apart = ranks(1, IN_A_RACK, nodeSelector={HOSTNAME: "aa1"})
    assert "tied" in world.place(tied, *apart).message


def test_a_pod_group_s_level_holds_for_every_member():
    assert domains(Racks(aa1=2, ab1=1, ab2=1, ab3=1).place(*ranks(3, {}), required_level=RACK)) == {"ab"}


def test_many_racks_that_only_seem_to_have_room_do_not_hide_the_one_that_has(monkeypatch):
    monkeypatch.setattr("gpuslice.scheduling.gang.topology.search._MAX_DEVICES_PASSED", 0)
    names = [f"a{rack}1" for rack in "abcdefghijklmnopqrst"]
    world = Racks(**dict.fromkeys(names, 4), za1=4, za2=4)
    apart = affinity("podAntiAffinity", HOSTNAME, job="x")
    assert domains(world.place(*ranks(2, IN_A_RACK, labels={"job": "x"}, affinity=apart))) == {"za"}

    for name in (*names, "za1", "za2"):
        cards = [gpu(index, nvlinkGroup=index // (2 if name[0] == "z" else 1)) for index in range(4)]
        world.cluster.set_slice(resource_slice(cards, name))
    linked = [{"matchAttribute": "gpuslice.dev/nvlinkGroup"}]
    pairs = [ranks(1, IN_A_RACK, claims=[claim(ask(count=2), constraints=linked)])[0] for _ in range(2)]
    assert domains(world.place(*pairs)) == {"za"}


def test_a_change_of_labels_is_seen_at_once():
    world = Racks(aa1=1, ab1=1)
    assert world.place(*ranks(2, IN_A_RACK)).reason is InvalidReason.NO_DOMAIN
    world.cluster.nodes.set_node(node("ab1", labels=labels_of("aa")))
    assert sorted(world.place(*ranks(2, IN_A_RACK))) == ["aa1", "ab1"]


# A preferred level


@pytest.mark.parametrize(("size", "expected"), [(3, {"ba"}), (4, {"aa", "ab"}), (6, {"ba", "aa", "ab"})])
def test_a_preference_falls_back_level_by_level(size, expected):
    assert domains(Racks(aa1=2, ab1=2, ba1=3).place(*ranks(size, preferred(RACK)))) == expected


def test_a_preference_falls_back_no_further_than_what_is_required():
    world, both = Racks(aa1=2, ab1=2, ba1=3), preferred(RACK) | required(BLOCK)
    assert domains(world.place(*ranks(3, both))) == {"ba"}
    assert domains(world.place(*ranks(4, both))) == {"aa", "ab"}
    assert world.place(*ranks(5, both)).reason is InvalidReason.NO_DOMAIN


def test_a_preference_chooses_among_equal_victims_but_costs_none():
    def victims(world):
        asked = asking(*ranks(2, preferred(RACK)))
        return keys(plan_preemption(world.cluster, asked, world.running, terminating=(), allowed=bool))

    world = Racks(aa1=1, ba1=1, ca1=1, ca2=1)
    for name in world.sizes:
        world.run(name, f"{name}:0")
    assert victims(world) == {"ca1", "ca2"}
    world.leave(world.running[0])
    assert len(victims(world)) == 1


# A gang that runs


def test_a_late_member_stays_in_its_gang_s_domain_even_if_it_names_none():
    world = Racks(aa1=1, ab1=1, ab2=1)
    others = running(world, *ranks(1, IN_A_RACK), on="ab1")
    assert world.place(*ranks(1, {}, first=1), scheduled=others) == ["ab2"]
    world.run("another", "ab2:0")
    message = world.place(*ranks(1, {}, first=1), scheduled=others).message
    assert f"must stay within {BLOCK}=a,{RACK}=b, where its other members are" in message


def test_a_gang_that_is_in_several_domains_grows_where_most_of_it_is():
    world = Racks(aa1=2, ab1=2, ab2=4)
    others = running(world, *ranks(3, IN_A_RACK), on="aa1 ab1 ab1")
    assert world.place(*ranks(1, IN_A_RACK, first=3), scheduled=others) == ["ab2"]


def test_a_new_revision_may_ask_for_another_level_and_is_told_why_its_rollout_waits():
    def revision(name, annotations):
        labels = {"pod-template-hash": name, "gpuslice.dev/gang-size": "2"}
        return owned(ranks(1, annotations)[0], "ReplicaSet", f"web-{name}", **labels)

    world = Racks(aa1=1, ab1=1, ba1=1)
    old = running(world, revision("old", IN_A_RACK), on="aa1")
    assert world.place(revision("new", required(BLOCK)), scheduled=old) == ["ab1"]
    assert "maxSurge: 0" in world.place(revision("new", IN_A_RACK), scheduled=old).message


# Kueue's pod sets


def test_pod_sets_get_a_domain_each_unless_they_are_a_group():
    def two_sets(annotations):
        return *ranks(2, annotations, role="master"), *ranks(3, annotations, role="worker")

    world, own = Racks(aa1=2, ab1=3, ba1=3, ba2=3), kueue(required_topology=RACK)
    assert world.place(*two_sets(own)) == ["aa1"] * 2 + ["ab1"] * 3
    assert domains(world.place(*two_sets(own | kueue(group_name="both")))) == {"ba"}


def test_pod_sets_may_ask_for_different_things_within_what_the_gang_requires():
    world, whole = Racks(aa1=1, aa2=1, ab1=3, ba1=2, ba2=1, bb1=2, bc1=1), required(BLOCK)
    on_a_node = ranks(2, whole | kueue(required_topology=HOSTNAME), role="a")
    in_a_rack = ranks(3, whole | kueue(preferred_topology=RACK), role="b")
    nodes = world.place(*on_a_node, *in_a_rack, *ranks(1, {}, role="c"))
    assert (nodes[:2], domains(nodes[2:5]), nodes[5]) == (["bb1"] * 2, {"ba"}, "bc1")


def test_a_pod_set_gives_up_its_first_choice_to_one_that_has_no_other():
    world, own = Racks(aa1=3, ab1=4), kueue(required_topology=RACK)
    choosy = ranks(2, own, role="b", cpu=1, nodeSelector={RACK: "a"})
    assert world.place(*ranks(3, own, role="a"), *choosy) == ["ab1"] * 3 + ["aa1"] * 2


def test_each_slice_is_in_one_domain_and_the_last_may_be_short():
    world, sliced = Racks(aa1=3, aa2=3, ab1=3), kueue(slice_required_topology=HOSTNAME, slice_size=2)
    nodes = world.place(*ranks(7, sliced))
    assert nodes[0:6:2] == nodes[1:6:2]
    assert "would have room for 3 of these 4" in world.place(*ranks(8, sliced)).message


def test_layers_of_slices_nest():
    layers = json.dumps([{"topology": BLOCK, "size": 4}, {"topology": RACK, "size": "2"}])
    world = Racks(aa1=3, ab1=1, ba1=1, ba2=1, bb1=3, ca1=5)
    nodes = world.place(*ranks(8, kueue(slice_required_topology_constraints=layers)))
    assert sorted(name[:2] for name in nodes[::2]) == ["ba", "bb", "ca", "ca"]
    assert all(len(domains(nodes[at : at + 4], 1)) == 1 for at in (0, 4))
    assert all(len(domains(nodes[at : at + 2])) == 1 for at in range(0, 8, 2))


@pytest.mark.parametrize("size", [{}, {"slice_size": 2}])
def test_each_job_of_a_job_set_is_a_slice(size):
    sliced = kueue(slice_required_topology=RACK, **size)
    one, two = (ranks(2, sliced, labels={"jobset.sigs.k8s.io/job-index": job}) for job in "01")
    nodes = Racks(aa1=3, ab1=1, ab2=1).place(one[0], two[0], one[1], two[1])
    assert len(domains(nodes[::2])) == len(domains(nodes[1::2])) == 1


def test_slices_begin_after_a_leader_of_another_template():
    sliced = kueue(slice_required_topology=HOSTNAME, slice_size=2)
    nodes = Racks(aa1=2, aa2=2).place(*ranks(1, {}, 0), *ranks(4, sliced, first=1))
    assert nodes[1::2] == nodes[2::2]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_replacement_rejoins_its_own_slice(indexed):
    world = Racks(aa1=3, ab1=1, ab2=4)
    members = ranks(4, kueue(slice_required_topology=RACK, slice_size=2), first=0 if indexed else None)
    others = running(world, *members[:3], on="aa1 aa1 ab1")
    assert world.place(members[3], scheduled=others) == ["ab2"]


@pytest.mark.parametrize("key", [HOSTNAME, "example.com/unlisted"])
def test_pods_that_kueue_has_pinned_go_where_it_chose_by_levels_of_its_own(key):
    world = Racks(aa1=1, ba1=1)
    for name in world.sizes:
        world.cluster.nodes.set_node(node(name, labels=labels_of(name) | {key: name}))
    asked = kueue(required_topology="example.com/unlisted")

    def pinned(annotations):
        return [ranks(1, annotations, nodeSelector={key: name})[0] for name in world.sizes]

    admitted = asked | {"kueue.x-k8s.io/workload": "job-1"}
    assert world.place(*pinned(admitted)) == ["aa1", "ba1"]
    assert world.place(*pinned(asked)).reason is InvalidReason.BAD_TOPOLOGY
    assert world.place(*pinned(admitted | IN_A_RACK)).reason is InvalidReason.NO_DOMAIN


def test_a_preference_in_kueue_s_terms_for_an_unlisted_level_gets_a_warning():
    first, _ = place_gang(Racks(aa1=2).cluster, asking(*ranks(2, kueue(preferred_topology="row"))))
    (warning,) = first.warnings
    assert warning.reason is WarningReason.TOPOLOGY_IGNORED and "'row'" in warning.message


# Mistakes


def layers(*sizes):
    return kueue(
        slice_required_topology_constraints=json.dumps([{"topology": RACK, "size": n} for n in sizes])
    )


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        (required("row"), {}, f"name one of {BLOCK}, {RACK}, {HOSTNAME}, or have an admin add it"),
        (preferred("row"), {}, "controller.gangs.topologyLabel"),
        (kueue(required_topology="row"), {}, "'row', which is not a topology level"),
        (IN_A_RACK, required(BLOCK), "give them all the same"),
        (
            kueue(required_topology=RACK, group_name="x"),
            kueue(preferred_topology=RACK, group_name="x"),
            "ask for different levels",
        ),
        (kueue(required_topology=RACK, preferred_topology=RACK), {}, "keep one"),
        (kueue(unconstrained_topology="yes"), {}, 'write "true" or "false"'),
        (kueue(group_name="x"), {}, "needs kueue.x-k8s.io/podset-required-topology"),
        (kueue(slice_required_topology=RACK), {}, "add what is missing"),
        (kueue(slice_size=2), {}, "add what is missing"),
        (kueue(slice_required_topology=RACK, slice_size=0), {}, "1 or more"),
        (layers(4) | kueue(slice_size=2), {}, "keep one form"),
        (layers(4, 3), {}, "make each divide the one before it"),
        (layers(), {}, "1 to 3 layers"),
        (layers(None), {}, "1 to 3 layers"),
        (kueue(slice_required_topology_constraints='[{"x":' * 50_000), {}, "cannot be read"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_fix(one, other, words):
    outcome = Racks(aa1=2).place(*ranks(1, one), *ranks(1, other, first=1))
    assert outcome.reason is InvalidReason.BAD_TOPOLOGY
    assert words in outcome.message


def test_members_that_share_a_claim_cannot_be_in_different_slices():
    shared = ranks(2, kueue(slice_required_topology=RACK, slice_size=1), claims=[claim(ask())])
    assert "share a claim" in Racks(aa1=2).place(*shared).message


def test_a_level_that_is_meant_for_several_pods_needs_a_gang():
    world, in_kueue_s_terms = Racks(__1=1), kueue(required_topology=RACK)
    assert "add gpuslice.dev/gang-size" in world.place(edited(member(), annotations=IN_A_RACK)).message
    alone = edited(member(), annotations=in_kueue_s_terms)
    assert world.place(alone) == ["__1"]
    assert "add gpuslice.dev/gang-size" in world.place(owned(alone, "Job", "train")).message


@pytest.mark.parametrize("labels", [["a,b"], ["a", "a"], [HOSTNAME, "a"], list(map(str, range(17)))])
def test_a_list_of_levels_that_cannot_be_meant_is_refused(labels):
    with pytest.raises(BadInput, match="the topology label"):
        read_levels(labels)
