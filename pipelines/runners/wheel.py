"""A wheel of the Turnmill that is running, for workers, however it was installed here."""

import base64
import hashlib
import os
import zipfile
from collections.abc import Collection, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

import turnmill


def build_wheel(folder: str, extras: Collection[str], *, pinned: bool) -> str:
    """Write the wheel into `folder`. It requires `extras`, and if `pinned` the versions installed here."""
    version = metadata.version("turnmill")
    about = f"turnmill-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", "Name: turnmill", f"Version: {version}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in _requirements(extras, pinned)]
    members = dict(_package_files())
    members[f"{about}/METADATA"] = _lines(headers)
    members[f"{about}/WHEEL"] = _lines(
        ["Wheel-Version: 1.0", "Generator: turnmill", "Root-Is-Purelib: true", "Tag: py3-none-any"]
    )
    record = [f"{name},sha256={_digest(data)},{len(data)}" for name, data in members.items()]
    members[f"{about}/RECORD"] = _lines([*record, f"{about}/RECORD,,"])

    path = os.path.join(folder, f"turnmill-{version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in members.items():
            # With no dates the same code gives the same bytes, which Dataflow's artifact cache can reuse.
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return path


def _package_files() -> Iterator[tuple[str, bytes]]:
    root = Path(turnmill.__file__).parent
    # In a checkout, two of the folders are links.
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__pycache__")))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            yield path.relative_to(root.parent).as_posix(), path.read_bytes()


def _requirements(extras: Collection[str], pinned: bool) -> Iterator[str]:
    for wanted in map(Requirement, metadata.requires("turnmill") or ()):
        needed = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        # The worker's container brings the launcher's own version of Beam.
        if needed and wanted.name != "apache-beam":
            here = next(iter(metadata.distributions(name=wanted.name)), None) if pinned else None
            yield (
                f"{wanted.name}=={Version(here.version).public}"
                if here
                else f"{wanted.name}{wanted.specifier}"
            )


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
