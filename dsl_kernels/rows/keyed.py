"""Work on entries that are sorted by key, with a thread for each entry and none for a key that is absent."""

from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from dsl_kernels.ptx import select
from dsl_kernels.rows.boundaries import count_below
from dsl_kernels.rows.memory import Strip, read, read_index, write
from dsl_kernels.rows.reduce import reduce_segment, sum_chunk
from dsl_kernels.rows.specs import CHUNK, AddByKey, AddByKeyArguments, DropRepeatsArguments
from dsl_kernels.rows.threads import launch_threads, row_and_strip, thread_number


@cute.jit
def launch_add(spec: Constexpr, arguments: AddByKeyArguments, stream: Any) -> None:
    entries, strips = arguments.sums.entries, arguments.sums.strips
    if entries >= CHUNK:
        launch_threads(_sum_chunks(spec, arguments), entries // CHUNK * strips, stream)
    launch_threads(_add_runs(spec, arguments), entries * strips, stream)


def _key(arguments: AddByKeyArguments, entry: Int64) -> Int32:
    """Negative if there is no such entry, or it names no row."""
    return read_index("int32", arguments.keys, entry, (entry >= 0) & (entry < arguments.sums.entries))


@cute.kernel
def _sum_chunks(spec: Constexpr, arguments: AddByKeyArguments) -> None:
    chunk, place = row_and_strip(arguments.sums.strips)
    first, last = _key(arguments, chunk * CHUNK), _key(arguments, chunk * CHUNK + (CHUNK - 1))
    if (first >= 0) & (first == last):
        sum_chunk(spec.sums, arguments.sums, chunk, place)


@cute.kernel
def _add_runs(spec: Constexpr, arguments: AddByKeyArguments) -> None:
    """The first entry of a run adds all of it, so each element has one writer and runs repeat."""
    entry, place = row_and_strip(arguments.sums.strips)
    before, key, after = _key(arguments, entry - 1), _key(arguments, entry), _key(arguments, entry + 1)
    if (key >= 0) & (key != before):
        _add_run(spec, arguments, place, key, entry, key == after)


def _add_run(
    spec: AddByKey, arguments: AddByKeyArguments, place: Int64, key: Int32, begin: Int64, goes_on: Boolean
) -> None:
    strip = Strip(spec.target_dtype, spec.sums.strip)
    address = strip.within(arguments.target, key, place * strip.length)
    words = strip.load_words(address, Boolean(True))
    # In a large table most runs have one entry, and need no search.
    searched = select(goes_on, arguments.sums.entries - (begin + 1), 0)
    later_keys = Strip("int32").at(arguments.keys.address, begin + 1)
    end = begin + 1 + count_below(later_keys, searched, Int64(key) + 1)
    totals = reduce_segment(spec.sums, arguments.sums, place, Int32(begin), Int32(end))[0]
    updated = [old + total for old, total in zip(strip.values(words), totals, strict=True)]
    strip.store(address, updated, Boolean(True))


@cute.jit
def launch_drop_repeats(spec: Constexpr, arguments: DropRepeatsArguments, stream: Any) -> None:
    launch_threads(_drop_repeats(arguments), arguments.entries, stream)


@cute.kernel
def _drop_repeats(arguments: DropRepeatsArguments) -> None:
    keys, values, out, entries = arguments
    entry = thread_number()
    exists = entry < entries
    follows = exists & (entry > 0)
    key, key_before = read("int32", keys, entry, exists), read("int32", keys, entry - 1, follows)
    value, value_before = read("int32", values, entry, exists), read("int32", values, entry - 1, follows)
    repeats = follows & (key == key_before) & (value == value_before)
    write("int32", out, entry, select(repeats, Int32(-1), value), exists)
