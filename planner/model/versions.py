"""This library's version, and those of others, found without importing them."""

from collections.abc import Iterable
from contextlib import suppress

__version__ = "0.2.0"


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    """The version of each of these distributions that is installed, in the order given."""
    from importlib import metadata

    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
