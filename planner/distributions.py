"""Which libraries are installed, found without importing them."""

from collections.abc import Iterable
from contextlib import suppress


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    """The version of each of these distributions that is installed, in the order given."""
    from importlib import metadata

    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
