"""Installs turnmill/, transforms/ and pipelines/ under the one import name `turnmill`."""

from setuptools import find_packages, setup

MAPPED = {"turnmill.transforms": "transforms", "turnmill.pipelines": "pipelines"}

setup(
    # The search follows the links in turnmill/, so it finds the mapped folders too.
    packages=sorted({*find_packages(include=["turnmill", "turnmill.*"]), *MAPPED}),
    package_dir={"turnmill": "turnmill", **MAPPED},
)
