import difflib
import json
from textwrap import dedent

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice.api.errors import BadInput
from gpuslice.commands.check.documents import parse_documents
from gpuslice.commands.convert.texts import convert_text
from gpuslice.manifests.conversion.pods import Options
from tests.convert.builders import container, old_pod

POD = "kind: Pod\napiVersion: v1\nmetadata: {name: app}\n"


def rewritten(text):
    result = convert_text(text, "file", Options())
    assert convert_text(result.text, "file", Options()).text == result.text
    return result


def objects(text):
    return [each.data for each in parse_documents(text, "file")]


def changed_lines(text):
    """Of the last document."""
    after = rewritten(text).text.rpartition("---\n")[2]
    lines = list(difflib.unified_diff(text.splitlines(), after.splitlines(), n=0, lineterm=""))[2:]
    return [line for line in lines if not line.startswith("@@")]


def test_only_the_lines_at_stake_change_and_every_comment_stays():
    text = dedent("""\
        kind:   Pod
        apiVersion: 'v1'
        metadata: { name: app }  # é
        spec:
            hostname: ~
            tolerations: [{operator: Exists}]
            containers:
              - name: a
                args:
                - "folded
                  # text"
                resources:
                    limits:  # the card
                        # is needed
                        nvidia.com/gpu: 1  # for now

              # the second
              - name: b
                resources: {limits: {nvidia.com/gpu: 1, cpu: 0.50}}
            subdomain: |
                text
        """)
    assert changed_lines(text) == [
        "-            limits:  # the card",
        "-                # is needed",
        "-                nvidia.com/gpu: 1  # for now",
        "+            # the card",
        "+            # is needed",
        "+            # for now",
        "+            claims:",
        "+              - name: gpu",
        "-        resources: {limits: {nvidia.com/gpu: 1, cpu: 0.50}}",
        "+        resources: {limits: {cpu: 0.50}, claims: [{name: gpu-2}]}",
        "+    resourceClaims:",
        "+      - name: gpu",
        "+        resourceClaimTemplateName: app-gpu",
        "+      - name: gpu-2",
        "+        resourceClaimTemplateName: app-gpu",
    ]


def test_other_documents_come_out_byte_for_byte_and_a_template_is_written_once():
    head, other = "# Licence\r\n\r\n", "---   # odd\r\nkind:    Service\r\nx: [ 1,2 ]\r\n...\r\n---\r\n"
    pod = yaml.safe_dump(old_pod(container(gpu=1))).replace("\n", "\r\n")
    text = rewritten(head + pod + other + pod).text
    assert text.startswith(head)
    assert other in text
    assert "\n" not in text.replace("\r\n", "")
    assert [each["kind"] for each in objects(text)] == ["ResourceClaimTemplate", "Pod", "Service", "Pod"]
    assert rewritten(head + other.rstrip()).text == head + other.rstrip()


ANCHORED = {
    "resources": "- {name: a, resources: &r {limits: {nvidia.com/gpu: 1}}}\n- name: b\n  resources: *r",
    "container": "- &a\n  name: a\n  resources: {limits: {nvidia.com/gpu: 1}}\n- <<: *a\n  name: b",
    "from yq": "- &a {name: a, resources: {limits: {nvidia.com/gpu: 1}}}\n- !!merge <<: *a\n  name: b",
    "limits": "- name: a\n  resources:\n    limits: &l\n      nvidia.com/gpu: 1\n    requests: *l\n"
    "- {name: b, resources: {limits: {<<: *l, cpu: 1}}}",
    "count": "- {name: a, resources: {limits: {nvidia.com/gpu: &n 1}}, args: [*n]}\n"
    "- {name: b, resources: {limits: {nvidia.com/gpu: *n}}}",
    "merge in place": "- name: a\n  resources:\n    limits:\n      <<: &g\n        nvidia.com/gpu: 1\n"
    "      cpu: 1\n- <<: [{resources: {limits: *g}}]\n  name: b",
}


@pytest.mark.parametrize("containers", ANCHORED.values(), ids=ANCHORED)
def test_containers_that_share_an_anchor_do_not_come_to_share_a_gpu(containers):
    body = "".join(f"  {line}\n" for line in containers.splitlines())
    _, pod = yaml.safe_load_all(rewritten(f"{POD}spec:\n  containers:\n{body}").text)
    assert [each["resources"]["claims"] for each in pod["spec"]["containers"]] == [
        [{"name": "gpu"}],
        [{"name": "gpu-2"}],
    ]
    assert "nvidia" not in str(pod)
    assert pod["spec"]["containers"][0].get("args", [1]) == [1]


def test_an_alias_that_still_means_the_same_stays_an_alias():
    result = rewritten(
        dedent("""\
        apiVersion: kubeflow.org/v1
        kind: PyTorchJob
        metadata: {name: mnist, namespace: team}
        spec:
          pytorchReplicaSpecs:
            Master:
              template: &rank
                spec:
                  containers:
                  - {image: a, resources: {limits: {nvidia.com/gpu: 1}}}
            Worker: {replicas: 3, template: *rank}
        """)
    )
    assert result.text.endswith("    Worker: {replicas: 3, template: *rank}\n")
    assert objects(result.text)[0]["metadata"] == {"name": "mnist-gpu", "namespace": "team"}
    assert "its CRD must allow resourceClaims" in result.findings[0].warnings[0]


MEMBER = {"spec": old_pod(container(gpu=2))["spec"]}


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        *(
            (kind, {"spec": {"template": MEMBER}})
            for kind in ("Deployment", "StatefulSet", "DaemonSet", "Job")
        ),
        ("CronJob", {"spec": {"jobTemplate": {"spec": {"template": MEMBER}}}}),
        ("PodTemplate", {"template": MEMBER}),
        ("PodList", {"items": [MEMBER | {"metadata": {"name": "x"}}]}),
        ("List", {"items": [old_pod(container(gpu=2), name="x")]}),
    ],
)
@pytest.mark.parametrize("write", [yaml.safe_dump, json.dumps])
def test_pods_are_found_in_every_kind_of_workload(kind, body, write):
    result = rewritten(write({"apiVersion": "v1", "kind": kind, "metadata": {"name": "x"}} | body))
    assert ("limits" in result.text, result.text.count("nvidia")) == (False, 1)  # In the toleration.
    assert result.text.count("x-2xgpu") == 2
    assert result.findings[0].left == []


def test_json_stays_one_value_with_its_indentation():
    text = rewritten(json.dumps(old_pod(container(gpu=1)), indent="\t")).text
    assert [each["kind"] for each in json.loads(text)["items"]] == ["ResourceClaimTemplate", "Pod"]
    assert text.startswith('{\n\t"apiVersion"')


def test_ray_is_told_the_number_of_gpus_that_it_can_no_longer_read():
    groups = [{"template": MEMBER}, {"template": MEMBER, "rayStartParams": {"num-gpus": "1"}}]
    head = {"template": old_pod(container()), "rayStartParams": {}}
    cluster = {"kind": "RayCluster", "spec": {"headGroupSpec": head, "workerGroupSpecs": groups}}
    spec = objects(rewritten(yaml.safe_dump(cluster)).text)[1]["spec"]
    told = [each["rayStartParams"] for each in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
    assert told == [{}, {"num-gpus": "2"}, {"num-gpus": "1"}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("kind: ResourceQuota\nspec: {hard: {requests.nvidia.com/gpu: 4}}", "GPUQueue"),
        ("kind: InferenceService\nspec: {model: {resources: {limits: {nvidia.com/gpu: 1}}}}", "spec.model"),
        ("kind: Prometheus\nspec: {containers: [{resources: {limits: {nvidia.com/gpu: 1}}}]}", "namespace"),
        ("resources: {limits: {nvidia.com/gpu: 1}}", "stays in resources.limits"),
        (POD + "spec: {containers: [{resources: {limits: {aliyun.com/gpu-mem: 1}}}]}", "by hand"),
    ],
)
def test_what_is_not_in_a_pod_template_is_left_and_told_of(text, words):
    result = rewritten(text)
    assert result.text == text
    assert [words in each for each in result.findings[0].left] == [True]


def test_labels_that_are_named_like_a_resource_are_not_left_over():
    labels = {"nvidia.com/gpu": "true", "nvidia.com/mig-1g.10gb.count": "7"}
    member = old_pod(container(gpu=1), nodeSelector=labels) | {"metadata": {"labels": labels}}
    job = {"kind": "Job", "spec": {"selector": {"matchLabels": labels}, "template": member}}
    assert rewritten(yaml.safe_dump(job)).findings[0].left == []


def test_a_label_that_a_chart_writes_twice_stays_so():
    labels = "metadata:\n  name: app\n  labels:\n    app: a\n    app: a\n"
    text = f"kind: Pod\n{labels}spec:\n  containers:\n  - resources: {{limits: {{nvidia.com/gpu: 1}}}}\n"
    assert labels in rewritten(text).text


def test_a_patch_of_init_containers_gains_no_empty_list_of_containers():
    patch = POD + "spec: {initContainers: [{name: a, resources: {limits: {nvidia.com/gpu: 1}}}]}"
    assert list(objects(rewritten(patch).text)[1]["spec"]) == ["initContainers", "resourceClaims"]


def test_a_different_template_of_the_same_name_is_not_taken_for_ours():
    theirs = "kind: ResourceClaimTemplate\nmetadata: {name: app-gpu}\nspec: {}\n---\n"
    with pytest.raises(BadInput, match=r"file:5: Pod app: .* rename"):
        rewritten(theirs + yaml.safe_dump(old_pod(container(gpu=1))))


def test_an_edit_that_would_mean_something_else_is_not_made():
    with pytest.raises(BadInput, match="cannot be edited safely"):
        rewritten(POD + "? spec\n: ? containers\n  : - resources: {limits: {nvidia.com/gpu: 1}}\n")


def test_yaml_beyond_the_limit_is_refused_only_if_it_must_be_edited(monkeypatch):
    monkeypatch.setattr("gpuslice.commands.convert.texts.MAX_EDITED", 10)
    assert rewritten(POD).text == POD
    with pytest.raises(BadInput, match="too large to edit"):
        rewritten(yaml.safe_dump(old_pod(container(gpu=1))))


AMOUNTS = st.fixed_dictionaries(
    {},
    optional={
        "cpu": st.just("1"),
        "nvidia.com/gpu": st.just(1),
        "nvidia.com/gpumem": st.just("3k"),
        "x": st.just("#"),
    },
)


@st.composite
def tangled_pods(draw):
    """The same objects stand in several places, so the dumper gives them anchors."""
    amounts = st.sampled_from(draw(st.lists(AMOUNTS, min_size=1, max_size=2)))
    resources = st.fixed_dictionaries(
        {"limits": amounts}, optional={"requests": amounts, "claims": st.none()}
    )
    chosen = st.sampled_from(draw(st.lists(resources, min_size=1, max_size=2)))
    one = st.fixed_dictionaries({"resources": chosen}, optional={"args": st.just(["a\n  # b\n", "y" * 70])})
    some = st.lists(st.sampled_from(draw(st.lists(one, min_size=1, max_size=2))), min_size=1, max_size=3)
    return old_pod(*draw(some), init=draw(some), annotations={"nvidia.com/use-gputype": "L4"})


@settings(max_examples=60, deadline=None)
@given(tangled_pods(), st.sampled_from([True, False, None]), st.sampled_from([2, 4]), st.booleans())
def test_any_layout_comes_to_mean_what_the_plain_data_does(pod, flow, indent, commented):
    text = yaml.safe_dump(pod, default_flow_style=flow, indent=indent, width=40)
    if commented:
        text = text.replace(":\n", ":  # note\n").replace(",\n", ",  # note\n")
    result, plain = rewritten(text).text, json.loads(rewritten(json.dumps(pod)).text)
    assert list(yaml.safe_load_all(result)) == plain.get("items", [plain])
    assert result.count("# note") == text.count("# note")
