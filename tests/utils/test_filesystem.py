"""Atomic writes after a kill, concurrently, and on a full disk."""

import errno

import pytest

from lidarpan.utils.filesystem import create_staging_directory, remove_partial_files, write_atomically


def test_write_consumes_partial_file_of_killed_writer(tmp_path):
    (tmp_path / ".partial-a.txt").write_text("left by a killed process")
    with write_atomically(tmp_path / "a.txt") as path, path.open("a") as file:
        file.write("new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "new")]


def test_concurrent_writers_use_separate_files(tmp_path):
    with write_atomically(tmp_path / "a.txt") as outer_path:
        outer_path.write_text("outer")
        with write_atomically(tmp_path / "a.txt") as inner_path:
            inner_path.write_text("inner")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["outer"]


def test_failed_write_keeps_file_and_names_it(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(OSError, match=r"/a\.txt"), write_atomically(tmp_path / "a.txt"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_cleanup_removes_only_stale_partial_files(tmp_path):
    (tmp_path / ".partial-stale.d").mkdir()
    for name in (".partial-12-a.json", ".partial-stale.lock", ".partial-stale.d/a.npz", ".partial-notes.txt"):
        (tmp_path / name).touch()
    with write_atomically(tmp_path / "b.txt") as path, create_staging_directory(tmp_path, "c") as directory:
        remove_partial_files(tmp_path)
        assert set(tmp_path.iterdir()) == {
            path,
            directory,
            directory.with_suffix(".lock"),
            tmp_path / ".partial-notes.txt",
        }
