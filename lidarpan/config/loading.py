"""YAML files with `extends:`, and `key=value` overrides."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from lidarpan.config.recipes import remove_overridden_recipe_keys
from lidarpan.errors import ConfigError, InputError

BUILTIN_DIRECTORY = next(
    parent / "configs" for parent in Path(__file__).resolve().parents[1:3] if (parent / "configs").is_dir()
)
"""The shipped configs: inside the package in a wheel, and beside it in a checkout, which need not be installed."""
_TEXT_KEYS = ("train_scenes", "val_scenes", "sources", "path")
"""Keys whose values are names. YAML would convert a name such as 2024_01, 1.10 or 2024-01-05 to another type."""


def _retag_names_as_strings(node: yaml.Node) -> None:
    """Make the scalar `node`, or each scalar in the sequence `node`, a string, unless it is null."""
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if isinstance(item, yaml.ScalarNode) and not item.tag.endswith(":null"):
            item.tag = "tag:yaml.org,2002:str"


class _Loader(yaml.SafeLoader):
    """Loads numbers with leading zeros as strings: they are frame names, which YAML would parse as octal."""

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        is_zero_padded = len(node.value) > 1 and node.value.startswith("0") and node.value.isdecimal()
        return node.value if is_zero_padded else self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Construct the mapping of `node`, rejecting a duplicate key, which would silently replace the earlier one."""
        seen_keys = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
            if key.value in _TEXT_KEYS:
                _retag_names_as_strings(value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def _parse_yaml(text: str | bytes, source: object, key: str | None = None) -> Any:
    """Parse `text`, which is a whole document or the value of `key`. Errors name `source`."""
    try:
        loader = _Loader(text)
        if (node := loader.get_single_node()) is None:
            return None
        if key in _TEXT_KEYS:
            _retag_names_as_strings(node)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise ConfigError(f"not valid YAML: {error.problem}.", source=source, line=line) from error
    except yaml.YAMLError as error:
        raise ConfigError("not a YAML text file. Save it as UTF-8.", source=source) from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the top-level mapping of the YAML file at `path`."""
    values = _parse_yaml(path.read_bytes(), path)
    if not isinstance(values, dict):
        raise ConfigError("expected YAML with 'key: value' lines.", path=path)
    return values


def _resolve_config_path(name: str | Path, directory: Path) -> Path:
    builtin_configs = {path.stem: path for path in sorted(BUILTIN_DIRECTORY.glob("*.yaml"))}
    if (directory / name).is_file():
        return directory / name
    if (stem := str(name).removesuffix(".yaml")) in builtin_configs:
        return builtin_configs[stem]
    if (BUILTIN_DIRECTORY / name).is_file():  # a base of the built-in configs, named by a copy of one of them
        return BUILTIN_DIRECTORY / name
    raise ConfigError(
        f"no such config. Give a YAML file, or one of: {', '.join(builtin_configs)}.", path=directory / name
    )


def merge_configs(base: Any, update: Any) -> Any:
    """Return `base` recursively updated with `update`.

    Mappings merge key by key, unless `update` names another `type`; any other value is replaced.
    """
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    if "type" in update and update["type"] != base.get("type"):
        return update
    return base | {key: merge_configs(base.get(key), value) for key, value in update.items()}


def _layer_configs(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    return merge_configs(remove_overridden_recipe_keys(base, update), update)


def _load_with_bases(path: Path, visited_paths: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in visited_paths:
        raise ConfigError("'extends' leads back to this file. Remove the loop.", path=path)
    values = read_yaml(path)
    if "extends" not in values:
        return values
    base_path = _resolve_config_path(str(values.pop("extends")), path.parent)
    return _layer_configs(_load_with_bases(base_path, (*visited_paths, path.resolve())), values)


def _parse_override(override: str) -> dict[str, Any]:
    key, separator, text = override.partition("=")
    if not (key and separator):
        raise InputError(f"'{override}' is not an override. Write key=value, such as train.batch_size=2.")
    value = _parse_yaml(text, override, key.strip().rpartition(".")[2])
    for key_part in reversed(key.strip().split(".")):
        value = {key_part: value}
    return value


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Return the config `values` with each `dotted.key=value` string of `overrides` applied in order."""
    for override in overrides:
        values = _layer_configs(values, _parse_override(override))
    return values


def load_config(name: str | Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Load the config `name`, a YAML path or a built-in config's name, resolve its `extends` and apply `overrides`."""
    return apply_overrides(_load_with_bases(_resolve_config_path(name, Path()), ()), overrides)
