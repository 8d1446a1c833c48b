"""Selects, from a config's `recipes` section, the settings for the dataset that it trains on."""

from pathlib import Path
from typing import Any

from lidarpan.config import read_yaml
from lidarpan.config.loading import merge_configs
from lidarpan.config.recipes import RECIPES
from lidarpan.datasets.layouts import LAYOUTS, detect_layout
from lidarpan.datasets.opening import DataSettings
from lidarpan.errors import ConfigError
from lidarpan.structures.taxonomy import find_class_indices

_DEFAULT = "default"
_FALLBACK_LAYOUTS = {"kitti_tracking": "kitti"}


def _validate_recipes(recipes: Any) -> None:
    names = [_DEFAULT, *LAYOUTS]
    if not isinstance(recipes, dict):
        raise ConfigError(f"expected null, or settings under some of: {', '.join(names)}.", key=RECIPES)
    for name, recipe in recipes.items():
        if name not in names:
            raise ConfigError(f"unknown dataset. Use one of: {', '.join(names)}.", key=f"{RECIPES}.{name}")
        if not isinstance(recipe, dict | None):
            raise ConfigError("expected config sections, such as 'train: {epochs: 30}'.", key=f"{RECIPES}.{name}")


def _select_recipe(recipes: dict[str, Any], data: DataSettings) -> dict[str, Any]:
    if all(source.type == "simulated" for source in data.sources):
        return {}
    default_recipe = recipes.get(_DEFAULT) or {}
    if len(data.sources) > 1:
        return default_recipe
    (source,) = data.sources
    try:
        layout = source.type or detect_layout(source)[0].layout
    except ValueError:  # opening the dataset reports it
        return default_recipe
    recipe = merge_configs(default_recipe, recipes.get(layout, recipes.get(_FALLBACK_LAYOUTS.get(layout, ""))) or {})
    if counts := recipe.get("augment", {}).get("paste", {}).get("counts"):
        # GT sampling quotas apply only to the classes that the run still has under the same name.
        names = [name for name in counts if find_class_indices([name], source.rename) == [-1]]
        if data.classes is not None:
            names = [name for name in names if name in (*data.classes.things, *data.classes.box_classes)]
        paste = recipe["augment"]["paste"] | {"counts": {name: counts[name] for name in names}}
        return recipe | {"augment": recipe["augment"] | {"paste": paste}}
    return recipe


def _substitute_stored_values(recipe: Any, stored: Any) -> Any:
    if not (isinstance(recipe, dict) and isinstance(stored, dict)):
        return stored
    return {key: _substitute_stored_values(value, stored[key]) for key, value in recipe.items() if key in stored}


def apply_recipe(values: dict[str, Any], stored_config_path: Path | None = None) -> dict[str, Any]:
    """Return the config `values` with its `recipes` section resolved for the sources in its `data` section.

    `recipes.default` applies to any data on disk, and the entry for a single source's layout overrides it. The
    simulated streets have no recipe. If `stored_config_path` exists, it is the config of a run to resume, and supplies
    the value of every key that the recipe sets.
    """
    recipes = values.get(RECIPES)
    values = {key: value for key, value in values.items() if key != RECIPES}
    if recipes is None:
        return values
    _validate_recipes(recipes)
    try:
        data = DataSettings.model_validate(values.get("data", {}))
    except ValueError:  # parsing the whole config reports it
        return values
    recipe = _select_recipe(recipes, data)
    if stored_config_path is not None and stored_config_path.is_file():
        recipe = _substitute_stored_values(recipe, read_yaml(stored_config_path))
    return merge_configs(values, recipe)
