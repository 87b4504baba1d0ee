"""Ships `cc/` inside the package, which compiles it on first use. pyproject.toml has the rest."""

from setuptools import find_namespace_packages, find_packages, setup

setup(
    packages=[
        *find_packages(include=["tf_accum*"]),
        "tf_accum.cc",
        *(f"tf_accum.cc.{folder}" for folder in find_namespace_packages("cc")),
    ],
    package_dir={"tf_accum.cc": "cc"},
    package_data={"": ["py.typed", "*.h", "*.cc", "*.cu"]},
)
