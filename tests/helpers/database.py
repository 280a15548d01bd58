"""Access to the private database of a `Memory`, to arrange or inspect rows that no service exposes."""


def get_database(memory):
    return memory._db
