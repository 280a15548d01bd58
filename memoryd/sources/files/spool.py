"""An append-only list that spills to disk, so that memory use does not depend on input size."""

import pickle
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile


class SpooledList[T]:
    def __init__(self) -> None:
        # The file is unlinked and owner-only: no text persists, and no other user can alter the pickles.
        self._file = SpooledTemporaryFile(max_size=2**20)  # noqa: SIM115
        self._end_offset = 0

    def __del__(self) -> None:
        self._file.close()

    def append(self, item: T) -> int:
        """Store `item` and return its offset."""
        offset = self._end_offset
        if self._file.tell() != offset:
            self._file.seek(offset)
        self._end_offset += self._file.write(pickle.dumps(item))
        return offset

    def __getitem__(self, offset: int) -> T:
        self._file.seek(offset)
        item: T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[T]:
        offset = 0
        while offset < self._end_offset:
            item = self[offset]
            offset = self._file.tell()
            yield item
