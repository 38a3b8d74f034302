"""The machine: cores, threads and the memory allocator."""

import ctypes
import itertools
import os
import platform
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Protocol, TypeVar

from utils.core.errors import SkyoloError

Item = TypeVar("Item")
Output = TypeVar("Output")
Output_co = TypeVar("Output_co", covariant=True)

BF16_SWITCH = "SKYOLO_CPU_BF16"
"""The environment variable that overrides whether the CPU counts as having bf16 instructions."""
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def count_cores() -> int:
    """Return the number of cores that this process may use. OMP_NUM_THREADS lowers it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(thread_limit))) if thread_limit.isdecimal() else cores


def read_switch(name: str, default: bool) -> bool:
    """Return whether the environment variable `name` is 1 or 0; `default` if it is unset or empty."""
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise SkyoloError(f"The environment variable {name} takes 0 or 1, not '{value}'.")
    return value == "1" if value else default


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps each feature map and faults its pages in again."""
    if _uses_glibc():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, (2 << 30) - 1)
        mallopt(M_ARENA_MAX, 1)


def does_allocator_release_memory() -> bool:
    """Return whether this process has glibc's allocator, and has not called `keep_freed_memory`."""
    return _uses_glibc() and not keep_freed_memory.cache_info().currsize


def _uses_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


class Future(Protocol[Output_co]):
    """The part of a future that `concurrent.futures` and Dask have in common."""

    def result(self) -> Output_co: ...

    def cancel(self) -> object: ...


def iterate_results(
    submit: Callable[[Item], Future[Output]], items: Iterable[Item], prefetch_count: int
) -> Generator[Output, None, None]:
    """The results of submitting each item, in order, with at most `prefetch_count` unread ones pending."""
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def prefetch_map(
    function: Callable[[Item], Output], items: Iterable[Item], threads: int
) -> Generator[Output, None, None]:
    """`map` on `threads` threads (none: in the caller's), ordered, lazy and bounded in memory.

    Close it if it may be left early, so that its threads stop then, not at a later collection.
    """
    if threads < 1:
        yield from map(function, items)
    else:
        with ThreadPoolExecutor(threads) as pool:
            yield from iterate_results(lambda item: pool.submit(function, item), items, 2 * threads)


def peek_count(items: Iterable[Item], max_count: int) -> tuple[int, Iterator[Item]]:
    """Return the item count, capped at `max_count`, and an iterator of all items that releases each in turn."""
    iterator = iter(items)
    buffered = deque(itertools.islice(iterator, max_count))
    return len(buffered), itertools.chain((buffered.popleft() for _ in range(len(buffered))), iterator)
