"""The thread pool for searches and prompt assembly, which are on a chat reply's critical path."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

# A separate pool, since writers waiting on a database lock can exhaust the routes' pool. It is small, since
# more threads would only contend for the GIL.
_executor = ThreadPoolExecutor(8, "search")
_THREADS_PER_SPACE = 2  # so that one space's index rebuild does not block the others
_semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()


async def run_in_search_pool[T](space: str, function: Callable[[], T]) -> T:
    semaphore = _semaphores.setdefault(space, asyncio.Semaphore(_THREADS_PER_SPACE))
    await semaphore.acquire()
    future = asyncio.wrap_future(_executor.submit(function))
    future.add_done_callback(lambda _: semaphore.release())
    return await asyncio.shield(future)  # keep the semaphore until the thread ends, even if cancelled
