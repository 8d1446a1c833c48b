import pytest

from lidarpan.datasets import caching
from lidarpan.datasets.opening import DataSettings, open_dataset


@pytest.fixture
def dataset_factory(tmp_path_factory, monkeypatch):
    """A function that opens sources as a config would, with a separate index cache for each test."""
    cache_directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(caching, "get_cache_directory", lambda: cache_directory)

    def open_sources(*sources, split="train", **settings):
        return open_dataset(DataSettings.parse({"sources": list(sources), **settings}, "config"), split)

    return open_sources
