"""Work done ahead in threads, for calls that release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads[T, R](function: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R]:
    """`map`, with at most `ahead` results made besides the one that the caller has."""
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="lockstep-reader")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
