"""Precedence of a config's `recipes` section, which holds settings per dataset.

A recipe overrides the other sections of its own file. Whatever is set later, by an extending file or an override, is
removed from the inherited recipes and therefore overrides them.
"""

from typing import Any

RECIPES = "recipes"
_SUPERSEDED_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    "train": {
        "batch_size": ("global_batch_size",),
        "accumulate": ("global_batch_size", "batch_size"),
        "global_batch_size": ("min_steps_per_epoch",),
        "optimizer": ("learning_rate", "learning_rate_scales", "weight_decay", "schedule", "warmup"),
    },
    "data.grid": {"voxel": ("low", "high")},
    "data.cameras": {"image_size": ("resize_width",)},
    "augment": {"balance": ("extend_epoch",)},
    "augment.paste": {"count": ("counts",)},
}
"""By section: the further recipe keys that an explicit key removes, because they assume the recipe's value for it."""


def _remove_keys(recipe: dict[str, Any], base: Any, update: dict[str, Any], section: str) -> dict[str, Any]:
    if "type" in update and update["type"] != (base.get("type") if isinstance(base, dict) else None):
        return {}
    superseded_keys = {key for name in update for key in _SUPERSEDED_KEYS.get(section, {}).get(name, ())}
    remaining = {}
    for key, value in recipe.items():
        if key in superseded_keys:
            continue
        if key not in update:
            remaining[key] = value
        elif isinstance(value, dict) and isinstance(update[key], dict):
            base_value = base.get(key) if isinstance(base, dict) else None
            if nested := _remove_keys(value, base_value, update[key], f"{section}.{key}".lstrip(".")):
                remaining[key] = nested
    return remaining


def remove_overridden_recipe_keys(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    """Return the config `base` without the keys of its recipes that the config `update` sets."""
    if not isinstance(recipes := base.get(RECIPES), dict):
        return base
    remaining_recipes = {
        name: _remove_keys(recipe, base, update, "") if isinstance(recipe, dict) else recipe
        for name, recipe in recipes.items()
    }
    return base | {RECIPES: remaining_recipes}
