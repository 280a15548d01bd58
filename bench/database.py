"""Access to the private database of a `Memory`, for bulk loading."""

from memoryd.memory import Memory
from memoryd.store.database import Database


def get_database(memory: Memory) -> Database:
    return memory._db
