import errno
import mmap
import os

import pytest

from gpuslice.plugin import files


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    path = tmp_path / "spec.json"
    files.ensure(path, b"old")

    def full_disk(descriptor):
        assert [each.name for each in tmp_path.glob("*.json")] == ["spec.json"], (
            "a runtime would read the draft"
        )
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        files.ensure(path, b"new")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_an_upgrade_leaves_a_mapped_library_alone(tmp_path):
    library = tmp_path / "library.so"
    library.write_bytes(b"old")
    old = files.install(library, tmp_path / "host")
    with old.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert files.install(library, tmp_path / "host").stat().st_ino == os.fstat(file.fileno()).st_ino
        library.write_bytes(b"new")
        new = files.install(library, tmp_path / "host")
        assert (mapped[:], old.read_bytes(), new.read_bytes()) == (b"old", b"old", b"new")
    assert new.name == "library.so" and new.stat().st_mode & 0o777 == 0o755
