"""The array cache when it is truncated or unwritable."""

import os

import numpy as np
import pytest

from lidarpan.datasets import caching


def build_arrays():
    return {"first": np.arange(100), "second": np.ones(3)}


@pytest.mark.parametrize("name", ["arrays.json", "first.npy"])
@pytest.mark.parametrize("size", [0, 9])
def test_truncated_entry_is_rebuilt(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(caching, "get_cache_directory", lambda: tmp_path)
    caching.load_or_build_arrays("key", build_arrays)
    os.truncate(tmp_path / "datasets" / "key" / name, size)
    np.testing.assert_equal(caching.load_or_build_arrays("key", build_arrays), build_arrays())
    np.testing.assert_equal(caching.load_or_build_arrays("key", pytest.fail), build_arrays())


def test_unwritable_cache_returns_arrays_in_memory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(caching, "get_cache_directory", lambda: tmp_path / "file")
    np.testing.assert_equal(caching.load_or_build_arrays("key", build_arrays), build_arrays())
