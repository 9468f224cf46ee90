"""Lists the packages. The presets live once, in configs/, and ship in the wheel as megatrain.presets."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["megatrain", "megatrain.*"]), "megatrain.presets"],
    package_dir={"megatrain.presets": "configs"},
    package_data={"": ["*.yaml", "*.html", "py.typed"]},
)
