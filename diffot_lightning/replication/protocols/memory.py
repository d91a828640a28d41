"""Measuring the memory that a piece of work adds to a process."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from threading import Event, Thread
from typing import Any, TypeVar

import psutil

Result = TypeVar("Result")


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call ``function`` where no freed memory is left over to hide an allocation in."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def with_peak_bytes(work: Callable[[], Result], interval: float) -> tuple[Result, int]:
    """What ``work`` returns, and the most memory that it added, sampled every ``interval`` s."""
    process, done = psutil.Process(), Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(interval):
            sizes.append(process.memory_info().rss)

    (watcher := Thread(target=watch)).start()
    try:
        return work(), max(sizes) - sizes[0]
    finally:
        done.set()
        watcher.join()
