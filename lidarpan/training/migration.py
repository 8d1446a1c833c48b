"""Upgrades the config and resume metadata of a run that an earlier release started, so that it resumes as it was."""

from typing import Any

from lidarpan.config import Settings
from lidarpan.config.loading import merge_configs
from lidarpan.models.compatibility import upgrade_stored_settings
from lidarpan.models.spec import ModelSpec
from lidarpan.training.settings import RunSettings

_LEGACY_VALUES = {
    "train": {"balancer": "uncertainty", "keep_tasks": False},
    "data": {"version": 1},
    "augment": {"sampler_version": 1, "paste": {"fill_quota": False}},
}
"""The behavior of runs whose stored config predates these keys."""
_KEYS_WITH_CHANGED_DEFAULTS = (
    "data.version",
    "train.balancer",
    "train.keep_tasks",
    "augment.sampler_version",
    "augment.paste.fill_quota",
    "augment.paste.database_frames",
    "augment.paste.database_objects",
)


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's stored `config` with the former behavior for each key that it predates."""
    return merge_configs(_LEGACY_VALUES, config) | {"model": upgrade_stored_settings(config.get("model"))}


def migrate_resume_metadata(metadata: dict[str, Any], stored: RunSettings, spec: ModelSpec) -> dict[str, Any]:
    """Return the `metadata` of a resume file with every key that the current release writes.

    `stored` is the run's config. Values that the file predates are taken from the current `spec`, or are None.
    """
    stored_spec = {"intensity_max": spec.intensity_max} | metadata["spec"]
    stored_spec["model"] = upgrade_stored_settings(stored_spec["model"])
    defaults = {"frames_a_step": stored.train.batch_size, "teacher": None, "splits": None}
    position = {"best_uses_headings": False} | metadata["position"]
    return defaults | metadata | {"position": position, "spec": stored_spec}


def _inherit_key[Section: Settings](settings: Section, stored: Settings, key: str) -> Section:
    name, _, nested_key = key.partition(".")
    value = getattr(stored, name)
    if nested_key:
        value = _inherit_key(getattr(settings, name), value, nested_key)
    elif name in settings.model_fields_set:
        return settings
    return settings.model_copy(update={name: value})


def inherit_stored_defaults(settings: RunSettings, stored: RunSettings) -> RunSettings:
    """Return `settings` with the `stored` value of each key whose default has changed, unless it is set explicitly."""
    for key in _KEYS_WITH_CHANGED_DEFAULTS:
        settings = _inherit_key(settings, stored, key)
    return settings
