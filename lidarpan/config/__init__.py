"""Config files, overrides and validation. Each component's settings class is defined beside the component."""

from lidarpan.config.imports import import_subclass
from lidarpan.config.loading import load_config, read_yaml
from lidarpan.config.settings import Settings

__all__ = ["Settings", "import_subclass", "load_config", "read_yaml"]
