"""KAI's, Run:ai's and Volcano's requests, and parts of cards of any size."""

import copy
import json
import re
from fractions import Fraction

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice.api.decode import convert
from gpuslice.api.quantity import GIB, MIB, whole
from gpuslice.api.resource import Device, ResourceSlice
from gpuslice.cel.selector import compile_selector, view
from gpuslice.manifests.conversion.cards import Card, cards_in, part_of_card
from gpuslice.manifests.conversion.errors import Unconvertible
from gpuslice.manifests.conversion.gpu_request import GpuRequest, template
from gpuslice.manifests.conversion.pods import Options, asks_for_gpus, convert_pod
from tests.check.samples import as_yaml, device_class, gpu_slice
from tests.convert.builders import container, limited, old_pod
from tests.scheduling.builders import gpu

A100, H100, L4 = Card("NVIDIA A100", 80 * GIB), Card("NVIDIA H100", 81 * GIB), Card("NVIDIA L4", 24 * GIB)
MAIN = {"name": "main", "image": "none"}
OF_MAIN = "nvidia.com/container.main."


def converted(annotations, *containers, cards=(A100,), **pod):
    return convert_pod(
        old_pod(*containers or [MAIN], annotations=annotations, **pod), "app", Options(cards=cards)
    )


ANNOTATIONS = {
    "a fraction is memory and time": ({"gpu-fraction": "0.25"}, GpuRequest(memory=20480, compute=25), None),
    "with no quotes": ({"gpu-fraction": 0.5}, GpuRequest(memory=40960, compute=50), None),
    "a tiny one": ({"gpu-fraction": "0.005"}, GpuRequest(memory=409), None),
    "all of a card": ({"gpu-fraction": "1"}, GpuRequest(), "gets a whole GPU"),
    "memory is MiB": ({"gpu-memory": "3000"}, GpuRequest(memory=3000), None),
    "on each device": (
        {"gpu-memory": "3000", "gpu-fraction-num-devices": "2"},
        GpuRequest(count=2, memory=3000),
        None,
    ),
    "a container's is a quantity": ({f"{OF_MAIN}gpu-memory.request": "1G"}, GpuRequest(memory=954), None),
    "with its compute": (
        {f"{OF_MAIN}gpu-memory.limit": "2Gi", f"{OF_MAIN}gpu-compute.request": "0.3"},
        GpuRequest(memory=2048, compute=30),
        None,
    ),
    "it may grow to its limit": (
        {"gpu-memory": "1024", f"{OF_MAIN}gpu-memory.limit": "2Gi"},
        GpuRequest(memory=2048),
        "holds all of",
    ),
    "which may be a part": (
        {"gpu-fraction": "0.25", "kai.scheduler/container.main.gpu-memory.portion.limit": "0.5"},
        GpuRequest(memory=40960, compute=25),
        "holds all of",
    ),
    "MPS is named": (
        {"gpu-memory": "5", f"{OF_MAIN}gpu-compute.mode": "sm-sharing"},
        GpuRequest(memory=5),
        "no equivalent",
    ),
}


@pytest.mark.parametrize(("annotations", "ask", "note"), ANNOTATIONS.values(), ids=ANNOTATIONS)
def test_annotations_keep_their_meaning(annotations, ask, note):
    pod = old_pod(MAIN, annotations=annotations)
    before = copy.deepcopy(pod)
    result = convert_pod(pod, "app", Options(cards=[A100]))
    assert list(result.requests.values()) == [ask]
    assert [note in each for each in result.notes] == [True] * bool(note)
    assert bool(result.enlarged) == (not ask.memory)
    assert result.pod["metadata"] == {"name": "app"}
    assert result.pod["spec"]["containers"][0]["resources"] == {"claims": [{"name": "gpu"}]}
    assert (pod, asks_for_gpus(pod), asks_for_gpus(result.pod)) == (before, True, False)


@pytest.mark.parametrize(("limit", "memory"), [("0.5", 40960), ("4000M", 3815)])
def test_runais_older_limit_is_read_from_the_environment(limit, memory):
    main = MAIN | {"env": [{"name": "RUNAI_GPU_MEMORY_LIMIT", "value": limit}]}
    assert list(converted({"gpu-memory": "100"}, main).requests.values()) == [GpuRequest(memory=memory)]


@pytest.mark.parametrize(
    ("annotations", "holders"),
    [
        ({"gpu-memory": "5"}, ["a"]),
        ({"gpu-memory": "5", "gpu-fraction-container-name": "b"}, ["b"]),
        ({"gpu-memory": "5", "gpu-fraction-container-name": "init"}, ["init"]),
        ({"gpu-memory": "5", "nvidia.com/container.b.gpu-memory.limit": "9Mi"}, ["b"]),
        ({f"nvidia.com/container.{name}.gpu-memory.request": "1Gi" for name in "ab"}, ["a", "b"]),
    ],
)
def test_only_the_chosen_containers_get_a_slice(annotations, holders):
    spec = converted(annotations, {"name": "a"}, {"name": "b"}, init=[{"name": "init"}]).pod["spec"]
    assert [
        each["name"] for each in spec["initContainers"] + spec["containers"] if "resources" in each
    ] == holders
    assert len(spec["resourceClaims"]) == len(holders)


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({"gpu-fraction": "1.5"}, "such as 0.25"),
        ({"gpu-fraction": "0,5"}, "such as 0.25"),
        ({"gpu-fraction": "{{inputs.part}}"}, "such as 0.25"),
        ({"gpu-memory": "4Gi"}, "MiB, such as 4096 for 4Gi"),
        ({"gpu-memory": "4k"}, "MiB"),
        ({"gpu-memory": ["4"]}, "MiB"),
        ({f"{OF_MAIN}gpu-memory.request": "4096"}, "such as 4Gi"),
        ({"gpu-memory": "5", "gpu-fraction": "0.5"}, "remove one"),
        ({"gpu-memory": "5", "gpu-fraction-num-devices": "33"}, "up to 32"),
        ({"gpu-memory": "5", "gpu-fraction-container-name": "mian"}, "'mian', which the pod lacks"),
        ({"gpu-memory": "5", f"{OF_MAIN}gpu-memory.limt": "1Gi"}, "is unknown"),
    ],
)
def test_annotations_that_make_no_sense_are_named_with_their_fix(annotations, words):
    with pytest.raises(Unconvertible, match=re.escape(words)):
        converted(annotations)


def test_a_fraction_of_zero_asks_for_nothing():
    assert converted({"gpu-fraction": "0"}) is None


@pytest.mark.parametrize("annotation", ["gpu-memory", "nvidia.com/gpumem"])
def test_an_annotation_beside_a_whole_gpu_is_named_and_dropped(annotation):
    result = converted({annotation: "5000"}, container(gpu=1))
    assert list(result.requests.values()) == [GpuRequest()]
    assert [f"{annotation}: '5000'" in each and "whole GPU" in each for each in result.enlarged] == [True]
    assert "annotations" not in result.pod["metadata"]


VOLCANO = {
    "vGPUs": (
        {"vgpu-number": 2, "vgpu-memory": 3000, "vgpu-cores": 40},
        GpuRequest(count=2, memory=3000, compute=40),
    ),
    "memory implies one": ({"vgpu-memory": 3000}, GpuRequest(memory=3000)),
    "a percentage": ({"vgpu-number": 1, "vgpu-memory-percentage": 25}, GpuRequest(memory=20480)),
    "the older sharing": ({"gpu-memory": 1024}, GpuRequest(memory=1024)),
    "the older count": ({"gpu-number": 2}, GpuRequest(count=2)),
}


@pytest.mark.parametrize(("amounts", "ask"), VOLCANO.values(), ids=VOLCANO)
def test_volcanos_resources_keep_their_meaning(amounts, ask):
    result = converted(None, limited(**{f"volcano.sh/{name}": amount for name, amount in amounts.items()}))
    assert (list(result.requests.values()), result.enlarged) == ([ask], ())
    assert "volcano" not in str(result.pod)


def test_a_vgpu_with_no_memory_is_a_whole_gpu_and_says_so():
    (note,) = converted(None, limited(**{"volcano.sh/vgpu-number": 1})).enlarged
    assert "whole GPU: add volcano.sh/vgpu-memory" in note


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"nvidia.com/gpu": 1, "nvidia.com/gpumen": 5}, "did you mean nvidia.com/gpumem?"),
        ({"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-core": 5}, "did you mean volcano.sh/vgpu-cores?"),
        ({"nvidia.com/gpu": 1, "volcano.sh/vgpu-memory": 5}, "keep one project's"),
    ],
)
def test_a_container_is_not_converted_by_halves(limits, words):
    with pytest.raises(Unconvertible, match=re.escape(words)):
        converted(None, limited(**limits))


def slices_on(card, request):
    """Returns the memory of each alternative of the request that this card meets."""
    (entry,) = template({}, request)["spec"]["spec"]["devices"]["requests"]
    device = view("gpuslice.dev", convert(gpu(0, str(card.memory), productName=card.product), Device))
    return [
        whole(way["capacity"]["requests"]["memory"])
        for way in entry.get("firstAvailable") or [entry["exactly"]]
        if all(
            compile_selector(each["cel"]["expression"]).matches(device) for each in way.get("selectors", ())
        )
    ]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sets(st.integers(4096, 300_000), min_size=1, max_size=12), st.sampled_from([2, 3, 4, 10]))
def test_parts_that_add_up_to_one_fit_on_every_card(sizes, parts):
    cards = [Card("NVIDIA X", size * MIB) for size in sizes]
    request = part_of_card(GpuRequest(), Fraction(1, parts), cards)
    assert msgspec.json.decode(msgspec.json.encode(request), type=GpuRequest) == request
    for card in cards:
        (memory,) = slices_on(card, request)
        assert memory * parts <= card.memory
        assert len(sizes) > 8 or memory * parts > card.memory * 0.7


def test_each_size_gets_its_own_part_even_after_a_driver_reserves_more():
    request = part_of_card(GpuRequest(), Fraction(1, 4), [A100, H100, L4])
    later = Card(A100.product, A100.memory - 100 * MIB)
    assert [slices_on(each, request) for each in (L4, A100, H100, later)] == [[6 * GIB], *[[20 * GIB]] * 3]


def test_a_part_is_taken_only_of_the_models_that_the_pod_accepts():
    cards = [A100, L4, Card("NVIDIA L40S", 48 * GIB)]
    annotations = {"nvidia.com/use-gputype": "l4"}
    (request,) = converted(annotations, container(gpumem_percentage=50), cards=cards).requests.values()
    assert (request.memory, request.on_larger_cards) == (12 * 1024, ())
    assert [slices_on(each, request) for each in cards] == [[], [12 * GIB], []]


def test_an_init_container_does_not_take_a_slice_that_is_too_small_on_some_cards():
    init = [container("setup", gpumem_percentage=50)]
    result = converted(None, container(gpumem=20_000), init=init, cards=[A100, L4])
    assert len(result.requests) == 2


def test_mig_instances_and_other_drivers_devices_are_no_cards():
    ours = gpu_slice()
    ours["spec"]["devices"][0]["allowMultipleAllocations"] = False
    theirs = ours | {"spec": ours["spec"] | {"driver": "gpu.nvidia.com"}}
    assert [cards_in(convert(each, ResourceSlice)) for each in (ours, theirs)] == [{L4}, set()]


QUARTERS = as_yaml(old_pod(MAIN, annotations={"gpu-fraction": "0.25", "gpu-fraction-num-devices": "2"}))


def test_the_files_slices_give_the_sizes_and_the_claim_is_valid(gpuslice):
    new = gpuslice("convert", "-", stdin=f"{as_yaml(device_class(), gpu_slice())}---\n{QUARTERS}")
    assert (new.status, "the files' GPUs: NVIDIA A100 (80Gi), NVIDIA L4 (24Gi)" in new.err) == (0, True)
    verdict = gpuslice("check", "-", "--json", stdin=new.out).verdict
    assert (verdict["result"], len(verdict["devices"]), verdict["warnings"]) == ("fits", 2, [])


def test_several_sizes_can_be_given(gpuslice):
    ran = gpuslice("convert", "-", "--gpu-memory=24Gi, 80Gi", stdin=QUARTERS)
    assert (ran.status, set(re.findall(r"memory: (\w+)", ran.out)), "cluster" in ran.err) == (
        0,
        {"6Gi", "20Gi"},
        False,
    )


def test_with_no_cluster_a_fraction_is_left_and_the_rest_is_converted(gpuslice):
    ran = gpuslice("convert", "-", "--json", stdin=f"{QUARTERS}---\n{as_yaml(old_pod(container(gpu=1)))}")
    first, second = json.loads(ran.out)
    assert (ran.status, first["templates"], second["templates"]) == (1, [], ["app-gpu"])
    assert re.match(r"gpu-fraction stays: .*--gpu-memory", *first["left"])
    assert "the cluster cannot be asked" in ran.err
