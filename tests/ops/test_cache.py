"""Kernel caches that are unwritable or truncated."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from lidarpan_ops.cache import get_cache_directory

KERNEL_SOURCE = "from lidarpan_ops.jit import jit\n@jit()\ndef get_number():\n    return 7\n"


def count_compilations(directory, cache_directory):

    command = [sys.executable, "-B", "-c", "import lidarpan_kernel; print(lidarpan_kernel.get_number())"]
    environment = os.environ | {"LIDARPAN_CACHE": str(cache_directory), "TMPDIR": str(directory)}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.stdout == "7\n", result.stderr
    return result.stderr.count("Compiling kernels")


def test_unwritable_cache_falls_back_and_truncated_files_are_rebuilt(tmp_path):
    (tmp_path / "file").touch()
    unwritable_directory = tmp_path / "file" / "cache"
    (tmp_path / "lidarpan_kernel.py").write_text(KERNEL_SOURCE)
    assert count_compilations(tmp_path, unwritable_directory) == 1
    for pattern in ("*.nbc", "*.nbi"):
        (path,) = (tmp_path / f"lidarpan-cache-{os.getuid()}").rglob(pattern)
        os.truncate(path, path.stat().st_size // 2)
        assert count_compilations(tmp_path, unwritable_directory) == 1
    assert count_compilations(tmp_path, unwritable_directory) == 0


def test_fallback_directory_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LIDARPAN_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shared_directory = tmp_path / f"lidarpan-cache-{os.getuid()}"
    shared_directory.mkdir()
    shared_directory.chmod(0o777)
    actual = get_cache_directory()
    assert actual != shared_directory and actual.stat().st_mode & 0o777 == 0o700


def test_triton_cache_is_moved_if_unwritable_and_rejects_truncated_kernels(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.runtime.cache import get_cache_manager

    from lidarpan_ops.gpu.cache import configure_triton_cache

    (tmp_path / "file").touch()
    monkeypatch.setenv("LIDARPAN_CACHE", str(tmp_path / "cache"))
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "file" / "triton")
        configure_triton_cache()
        manager = get_cache_manager("ab" * 32)
        group = {"kernel.cubin": manager.put(b"machine code", "kernel.cubin")}
        manager.put_group("kernel.json", group)
        assert Path(group["kernel.cubin"]).is_relative_to(tmp_path / "cache" / "triton")
        assert manager.get_group("kernel.json") == group
        os.truncate(group["kernel.cubin"], 4)
        assert manager.get_group("kernel.json") is None


def test_installation_key_is_computed_again_only_if_a_file_or_the_cache_changes(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from lidarpan_ops.gpu.cache import load_installation_key

    monkeypatch.setenv("LIDARPAN_CACHE", str(tmp_path / "cache"))
    library_path = tmp_path / "package" / "_C" / "library.so"
    library_path.parent.mkdir(parents=True)
    library_path.write_text("first")
    load_key = partial(load_installation_key, tmp_path / "package")
    assert load_key(library_path.read_text) == "first"
    assert load_key(lambda: pytest.fail("the key was computed again")) == "first"
    library_path.write_text("second")
    assert load_key(library_path.read_text) == "second"
    for path in (tmp_path / "cache").rglob("*.json"):
        os.truncate(path, 4)
    assert load_key(library_path.read_text) == "second"
