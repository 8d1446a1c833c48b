"""Map ops/ and configs/ into the wheel. Nothing is compiled."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["lidarpan", "lidarpan.*"]), *find_packages("ops"), "lidarpan.configs"],
    package_dir={"lidarpan": "lidarpan", "lidarpan_ops": "ops/lidarpan_ops", "lidarpan.configs": "configs"},
    package_data={"": ["*.yaml", "base/*.yaml", "tile_tables/*.json", "*.safetensors", "*.html", "py.typed"]},
)
