"""A thread-safe LRU cache, for values that `functools.lru_cache` cannot compute from their key."""

import threading

import cachetools


class LRUCache[K, V]:
    """Adds a lock to `cachetools.LRUCache`, in which even a read modifies state."""

    def __init__(self, max_size: int) -> None:
        self._values: cachetools.LRUCache[K, V] = cachetools.LRUCache(max_size)
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self._values[key] = value
