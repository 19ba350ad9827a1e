import pytest

from gpuslice.api.errors import BadInput
from gpuslice.sandbox import containerd, programs


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gpuslice"


def test_what_has_been_fetched_is_not_fetched_again():
    fills = []
    assert programs.cached("thing", fills.append) == programs.cached("thing", fills.append) == fills[0]
    assert len(fills) == 1


def test_what_a_killed_fetch_left_is_thrown_away(cache):
    (cache / "thing").mkdir(parents=True)
    (cache / "thing" / "half").touch()
    folder = programs.cached("thing", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.glob("[!.]*")] == ["whole"]


def test_an_interrupted_fetch_leaves_nothing(cache):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        programs.cached("thing", interrupted)
    assert not (cache / "thing").exists()


@pytest.mark.parametrize("version", ["1.34", "v1.34.3", "1.33.5", "../1.34.3", "1.34.3\n", ""])
def test_a_version_that_cannot_work_is_refused_before_any_download(version, cache):
    with pytest.raises(BadInput, match=r"1\.34\.0 or later"):
        programs.kubernetes(version)
    assert not cache.exists()


def host_containerd(folder, monkeypatch, version):
    for name in containerd.PROGRAMS:
        (folder / name).write_text(f"#!/bin/sh\necho containerd containerd.io {version} 7c3aca7\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


@pytest.mark.parametrize(("version", "wanted"), [("1.7.24~ds1", "1.7"), ("v2.0.4", "2"), ("2.1.9+ds1", None)])
def test_the_hosts_containerd_is_used_if_it_is_the_one_wanted(tmp_path, monkeypatch, version, wanted):
    host_containerd(tmp_path, monkeypatch, version)
    assert containerd.find(wanted) == tmp_path.resolve()


def test_where_containerd_2_cannot_be_had_only_the_default_gives_way(tmp_path, monkeypatch, capsys):
    host_containerd(tmp_path, monkeypatch, "1.7.24~ds1")
    assert containerd.find() == tmp_path.resolve()
    assert "Using containerd 1.7, because containerd 2 can be fetched only" in capsys.readouterr().err
    with pytest.raises(programs.Unavailable, match="Install containerd 2 "):
        containerd.find("2")


def test_without_apt_an_old_containerd_gets_the_mend(tmp_path, monkeypatch):
    host_containerd(tmp_path, monkeypatch, "1.6.20~ds1")
    with pytest.raises(programs.Unavailable, match="Install containerd 2 "):
        containerd.find()
