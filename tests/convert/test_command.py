import json
import os

import pytest
import yaml

from tests.check.samples import as_yaml, device_class, gpu_slice
from tests.convert.builders import container, old_pod

OLD = as_yaml(old_pod(container(gpu=1)))


@pytest.mark.parametrize(
    ("annotations", "amounts", "gpus"),
    [
        ({}, {"gpu": 2}, ["gpu-0", "gpu-1"]),
        ({}, {"gpu": 2, "gpumem": 1024, "gpucores": 20}, ["gpu-0", "gpu-1"]),
        ({"nvidia.com/use-gputype": "h100,l4"}, {"gpumem": 1024}, ["gpu-1"]),
        ({"nvidia.com/nouse-gputype": "L4"}, {"gpumem": 1024}, ["gpu-0"]),
        ({"nvidia.com/nouse-gputype": "L4"}, {"gpu": 2, "gpumem": 1024}, []),
    ],
)
def test_the_templates_get_the_right_gpus_on_1_34_without_a_warning(gpuslice, annotations, amounts, gpus):
    new = gpuslice("convert", "-", stdin=as_yaml(old_pod(container(**amounts), annotations=annotations)))
    world = as_yaml(device_class(), gpu_slice())
    verdict = gpuslice("check", "-", "--json", stdin=f"{world}---\n{new.out}").verdict
    assert sorted(each.rpartition("/")[2] for each in verdict["devices"]) == gpus
    assert (new.status, verdict["result"], verdict["warnings"]) == (0, "fits" if gpus else "no-fit", [])


def test_in_place_keeps_encoding_mode_and_links_and_leaves_other_files_untouched(gpuslice, tmp_path):
    real, link, other = tmp_path / "real", tmp_path / "pod.yaml", tmp_path / "other.yaml"
    real.write_text(OLD, "utf-16")
    real.chmod(0o640)
    link.symlink_to(real)
    other.write_text("kind: Service")
    before = other.stat()
    ran = gpuslice("convert", "--in-place", ".")
    assert (ran.status, ran.out, ran.err) == (
        0,
        "",
        "gpuslice: pod.yaml:1: Pod app: now claims from app-gpu\n",
    )
    assert "resourceClaimTemplateName: app-gpu" in real.read_text("utf-16")
    assert (link.is_symlink(), real.stat().st_mode & 0o777, other.stat().st_ino) == (
        True,
        0o640,
        before.st_ino,
    )


@pytest.mark.parametrize("bad", ["a: {{ b }}", as_yaml(old_pod(container(gpu=0.5))), "words"])
def test_one_bad_file_leaves_all_as_they_were(gpuslice, tmp_path, bad):
    (tmp_path / "a.yaml").write_text(OLD)
    (tmp_path / "b.yaml").write_text(bad)
    ran = gpuslice("convert", "-i", ".")
    assert (ran.status, ran.err.startswith("gpuslice: b.yaml:1")) == (2, True)
    assert [each.read_text() for each in sorted(tmp_path.iterdir())] == [OLD, bad]


def test_a_full_disk_loses_nothing(gpuslice, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.yaml").write_text(OLD)
    monkeypatch.setattr(os, "fsync", full)
    ran = gpuslice("convert", "-i", "a.yaml")
    assert (ran.status, "No space left" in ran.err) == (2, True)
    assert [each.read_text() for each in tmp_path.iterdir()] == [OLD]


def test_two_runs_in_one_folder_do_not_mix_their_files(gpuslice, tmp_path, monkeypatch):
    """As under `xargs -P` or pre-commit. The second runs while the first is writing."""

    def meanwhile(_):
        monkeypatch.setattr(os, "fsync", lambda _: None)
        statuses.append(gpuslice("convert", "-i", "b.yaml").status)

    statuses = []
    for name in "ab":
        (tmp_path / f"{name}.yaml").write_text(as_yaml(old_pod(container(gpu=1), name=name)))
    monkeypatch.setattr(os, "fsync", meanwhile)
    statuses.append(gpuslice("convert", "-i", "a.yaml").status)
    assert statuses == [0, 0]
    assert {
        path.name: [each["metadata"]["name"] for each in yaml.safe_load_all(path.read_text())]
        for path in tmp_path.iterdir()
    } == {"a.yaml": ["a-gpu", "a"], "b.yaml": ["b-gpu", "b"]}


def test_a_file_that_is_saved_meanwhile_is_not_overwritten(gpuslice, tmp_path, monkeypatch):
    (path := tmp_path / "a.yaml").write_text(OLD)
    monkeypatch.setattr(os, "fsync", lambda _: path.write_text(f"{OLD}# edited\n"))
    ran = gpuslice("convert", "-i", "a.yaml")
    assert (ran.status, "has changed" in ran.err) == (2, True)
    assert [each.read_text() for each in tmp_path.iterdir()] == [f"{OLD}# edited\n"]


def test_a_file_that_is_named_twice_is_rewritten_once(gpuslice, tmp_path):
    (tmp_path / "a.yaml").write_text(OLD)
    (tmp_path / "link.yaml").symlink_to("a.yaml")
    assert gpuslice("convert", "-i", ".", "a.yaml").status == 0
    assert (tmp_path / "a.yaml").read_text().count("kind: ResourceClaimTemplate") == 1


def test_several_files_make_one_stream(gpuslice, tmp_path):
    (tmp_path / "a.json").write_text('{"kind": "Service"}')
    (tmp_path / "b.yaml").write_text(OLD)
    ran = gpuslice("convert", "a.json", "b.yaml", "--class=spread")
    service, template, pod = yaml.safe_load_all(ran.out)
    assert (service["kind"], pod["kind"]) == ("Service", "Pod")
    assert template["spec"]["spec"]["devices"]["requests"][0]["exactly"] == {"deviceClassName": "spread"}


def test_the_json_is_the_published_format_and_what_is_left_exits_with_1(gpuslice):
    quota = "kind: ResourceQuota\nmetadata: {name: q, namespace: team}\nspec: {hard: {nvidia.com/gpu: 1}}"
    ran = gpuslice("convert", "-", "--json", stdin=f"{OLD}---\n{quota}")
    first, second = json.loads(ran.out)
    assert first == {
        "origin": "stdin:1",
        "kind": "Pod",
        "name": "app",
        "namespace": "",
        "templates": ["app-gpu"],
        "warnings": [],
        "left": [],
    }
    assert (ran.status, second["namespace"], len(second["left"])) == (1, "team", 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["-i"], "standard input"), (["--gpu-memory=80"], "such as 79Gi"), (["--class=A b"], "--class")],
)
def test_bad_options_are_refused(gpuslice, flags, words):
    ran = gpuslice("convert", "-", *flags, stdin=OLD)
    assert (ran.status, ran.out, words in ran.err) == (2, "", True)


@pytest.mark.parametrize("command", ["check", "convert"])
def test_an_empty_file_among_others_is_told_of(gpuslice, tmp_path, command):
    (tmp_path / "dump.yaml").write_text("# nothing\n")
    ran = gpuslice(command, "dump.yaml", "-", stdin=as_yaml(device_class(), gpu_slice()))
    assert (ran.status, "warning: dump.yaml holds no object" in ran.err) == (0, True)
