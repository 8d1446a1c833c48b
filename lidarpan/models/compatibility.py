"""Compatibility with 0.2.0: upgrades its stored model settings, and rejects parts written for its interface."""

import inspect
from typing import Any

from lidarpan.config import import_subclass
from lidarpan.errors import InputError
from lidarpan.models.parts import Head, Part
from lidarpan.models.registry import BUILT_IN

UPGRADE_REMEDY = 'Follow "Upgrading a custom part" in CHANGELOG.md.'
REPLACED_ATTRIBUTES = {
    "needs": "required_labels",
    "reads_voxels": 'required_features = frozenset({"voxel"})',
    "reads_bev": 'required_features = frozenset({"bev"})',
    "reads_exchange": "required_features",
    "makes_voxels": 'provided_features = frozenset({"voxel"})',
    "class_rows": "get_class_axis_labels",
    "prepare": "prepare_levels",
    "candidates": "generate_candidates",
}
"""Class attributes of the old interface, which the network would silently ignore, and what replaces each."""
FORMER_MAX_CANDIDATES = {"center": 4096, "anchor": 4096, "center_groups": 500}
"""The default that 0.2.0 wrote into every model file, by head type."""


def _has_parameter_count(function: Any, parameter_count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(parameter_count))
    except TypeError:
        return False
    return True


def check_part_interface(part_type: type[Part], base_class: type[Part]) -> None:
    """Raise `InputError`, with every required change, unless `part_type` implements the interface of `base_class`."""
    changes = [f"replace {old} with {new}" for old, new in REPLACED_ATTRIBUTES.items() if hasattr(part_type, old)]
    _, *parameters = inspect.signature(base_class.__init__).parameters
    if not _has_parameter_count(part_type.__init__, 1 + len(parameters)):
        changes.append(f"give __init__ the parameters ({', '.join(parameters)})")
    if issubclass(part_type, Head):
        changes += [f"declare {name}" for name in ("required_labels", "outputs") if not hasattr(part_type, name)]
        if not _has_parameter_count(part_type.decode, 3):
            changes.append("make decode(outputs, features) return a dict of the declared outputs")
    if changes:
        raise InputError(
            f"{part_type.__qualname__} does not implement the current {base_class.__name__} interface: "
            f"{'; '.join(changes)}. {UPGRADE_REMEDY}"
        )


def import_custom_part[PartT: Part](import_path: str, base_class: type[PartT]) -> type[PartT]:
    """Import the subclass of `base_class` at `import_path`, and check its interface."""
    try:
        part_type = import_subclass(import_path, base_class)
    except InputError as error:
        cause = error.__context__
        imports_lidarpan = isinstance(cause, ImportError) and (cause.name or "").startswith("lidarpan.models.")
        if imports_lidarpan and not import_path.startswith("lidarpan."):
            raise InputError(
                f"'{import_path}' was written for another version of the interface for parts ({cause}). "
                f"{UPGRADE_REMEDY}"
            ) from error
        raise
    check_part_interface(part_type, base_class)
    return part_type


def _upgrade_head(head: dict[str, Any]) -> dict[str, Any]:
    """Remove a default limit on candidates.

    A converted checkpoint, which always has `max_boxes` or `centre_range`, keeps its limit.
    """
    head_type = str(head.get("type"))
    if head_type == "query" and head.get("centre_range"):
        return {"max_candidates": head.get("queries")} | head
    if head.get("max_boxes") is None and head.get("max_candidates", 0) == FORMER_MAX_CANDIDATES.get(head_type):
        return head | {"max_candidates": None}
    return head


def _find_overwritten_heads(heads: dict[str, Any]) -> list[str]:
    """Return the built-in `heads` whose outputs 0.2.0 discarded: it used the last producer, or the first fallback."""
    tasks_by_output: dict[tuple[str, bool], list[str]] = {}
    for task, head in heads.items():
        if isinstance(head, dict) and (path := BUILT_IN["Head"].get(str(head.get("type")))):
            output = import_subclass(f"lidarpan.models.{path}", Head).outputs[0]
            tasks_by_output.setdefault((output.name, output.is_fallback), []).append(task)
    return [
        task
        for (_, is_fallback), tasks in tasks_by_output.items()
        for task in (tasks[1:] if is_fallback else tasks[:-1])
    ]


def upgrade_stored_settings(model: Any) -> Any:
    """Return the unvalidated `model` settings of a model file in the current form.

    Files of 0.2.0 and earlier are those without `auxiliary_heads`. Malformed settings pass through.
    """
    if not isinstance(model, dict) or "auxiliary_heads" in model or not isinstance(model.get("heads"), dict):
        return model
    heads = {task: _upgrade_head(head) if isinstance(head, dict) else head for task, head in model["heads"].items()}
    return model | {"heads": heads, "auxiliary_heads": _find_overwritten_heads(heads)}
