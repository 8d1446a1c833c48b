"""Import of user-defined classes that a config names by import path."""

from pkgutil import resolve_name

from lidarpan.errors import InputError


def import_subclass[Base](path: str, base: type[Base]) -> type[Base]:
    """Import and return the subclass of `base` at `path`: `package.module:Class` or `package.module.Class`."""
    try:
        imported = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot import '{path}' ({error}). Install it, or add its directory to PYTHONPATH."
        ) from error
    if not (isinstance(imported, type) and issubclass(imported, base)):
        raise InputError(f"'{path}' must be a subclass of {base.__module__}.{base.__name__}.")
    return imported
