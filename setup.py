"""Ships `cc/` inside the package, which compiles it on first use. pyproject.toml has the rest."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["tf_accum*"]), "tf_accum.cc"],
    package_dir={"tf_accum.cc": "cc"},
    package_data={"tf_accum": ["py.typed"], "tf_accum.cc": ["*/*.h", "*/*.cc", "*/*.cu"]},
)
