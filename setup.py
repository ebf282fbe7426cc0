"""Installs turnmill/, transforms/ and pipelines/ under the one import name `turnmill`."""

from setuptools import find_packages, setup

FOLDERS = {"turnmill": "turnmill", "turnmill.transforms": "transforms", "turnmill.pipelines": "pipelines"}

# Each folder is searched itself, because a source archive lacks the links in turnmill/.
inner = {f"{name}.{found}" for name, folder in FOLDERS.items() for found in find_packages(folder)}

setup(packages=sorted({*FOLDERS, *inner}), package_dir=FOLDERS)
