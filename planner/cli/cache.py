"""The `cache` command: shows or clears what the library keeps on disk."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dsl_kernels import storage
from planner.model.errors import PlannerError
from planner.routing import records
from planner.routing.explanation import duration

_PARTS = ("kernels", "tuning")
# PLANNER_CACHE_DIR may name a folder that holds other things too, and other programs name files by digests.
# So a file is ours only if its content bears out its name: after the digest, each ending has its test.
_ENDINGS: dict[str, Callable[[Path], bool]] = {
    r"\.o": lambda path: storage.is_whole(path.read_bytes()),
    r"\.json": lambda path: records.read_own(path) is not None,
    r"\.lock": lambda path: not path.stat().st_size,
    r"\.[0-9a-f]{8}\.draft(\.o)?": lambda path: True,
}


def register(subparsers: Any) -> None:
    summary = "show or clear the compiled kernels and tuned winners"
    parser = subparsers.add_parser("cache", help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("part", nargs="?", choices=_PARTS, help="default: both")


def run(args: argparse.Namespace) -> int:
    parts = [args.part] if args.part else _PARTS
    with in_use():
        if args.action == "clear":
            lines = [_clear(storage.cache_directory() / part) for part in parts]
        else:
            tuned = records.stored() if "tuning" in parts else ()
            lines = [overview(), *(line for path, record in tuned for line in _describe(path, record))]
    print(*map(_as_text, lines), sep="\n")
    return 0


class UnusableError(PlannerError):
    """The cache cannot be read or written."""


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Gives the remedy for whatever is wrong with the cache."""
    try:
        yield
    except OSError as error:
        raise UnusableError(f"{error}; {storage.REMEDY}") from error


def overview() -> str:
    folder = storage.cache_directory()
    sizes = [size for path, size in _own_files(folder / "kernels") if path.suffix == ".o"]
    winners = sum(not _why_unused(path, record) for path, record in records.stored())
    line = f"{folder}: kernels {len(sizes)} ({sum(sizes) / 1e6:.1f} MB), tuned winners {winners}"
    try:
        if sizes:
            storage.require_protected(folder / "kernels")
    except PermissionError as error:
        return f"{line}; no kernel is loaded from here, as {error}"
    return line


def _describe(path: Path, record: records.Record | None) -> Iterator[str]:
    if reason := _why_unused(path, record):
        yield f"  {path.name} is unused: {reason}"
    if record:
        winner = record.timings[0]
        versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
        indent = "    " if reason else "  "
        yield f"{indent}{record.measured_on}: {winner.backend} {winner.config}, {duration(winner.seconds)}"
        yield f"    for backend={record.backend!r} on {record.gpu}, with {versions}"


def _why_unused(path: Path, record: records.Record | None) -> str | None:
    """The GPU and its driver are left out, since other machines may share the folder."""
    if record is None:
        return "it is no tuning file that this release can read"
    if path != records.path_of(record):
        return "it was renamed, or its key was edited"
    if not _is_candidate(record.timings[0]):
        return "its fastest entry is no candidate of this release"
    here = records.library_versions()
    for name in sorted({*here, *record.versions} - {"cuda-driver"}):
        if record.versions.get(name) != here.get(name):
            return f"it was tuned with another {name} than is installed here ({here.get(name, 'none')})"
    return None


def _is_candidate(timing: records.Timing) -> bool:
    from planner.backends.cutlass.choices import is_on_the_menu

    if timing.backend == "cutlass":
        return is_on_the_menu(timing.config)
    return timing[:2] in (("cublas", "gemmEx"), ("fp16x3", "halves")) or (
        timing.backend == "ozaki" and timing.config.startswith("Ozaki(")
    )


def _as_text(line: str) -> str:
    """A terminal would obey the control characters in a file's words or its name."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def _own_files(folder: Path) -> Iterator[tuple[Path, int]]:
    """Each with its size."""
    for path in storage.files_in(folder):
        for ending, is_ours in _ENDINGS.items():
            with contextlib.suppress(OSError):  # It may be another user's, or just have been cleared.
                if re.fullmatch("[0-9a-f]{32}" + ending, path.name) and is_ours(path):
                    yield path, path.stat().st_size


def _clear(folder: Path) -> str:
    ours = [path for path, _ in _own_files(folder) if not path.is_symlink()]
    for path in ours:
        path.unlink(missing_ok=True)
    others = len(storage.files_in(folder))
    left = f", and left {others} that this library did not write or cannot recognise" if others else ""
    return f"Removed {len(ours)} file{'s' * (len(ours) != 1)} from {folder}{left}"
