"""Storage and search of int8 vectors.

A Hamming scan of their sign bits selects candidates for exact scoring.
"""

from collections.abc import Iterator
from typing import Any

import numkong
import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
IndexArray = NDArray[np.intp]

_BLOCK_ROWS = 8192
_SAMPLE_STRIDE = 16
# The mean is shrunk by this many zero vectors, so that it does not cancel the vectors of a small space.
_MEAN_PRIOR = 30


def quantize_vectors(vectors: FloatArray) -> NDArray[np.int8]:
    """Scale each row of `vectors` to the int8 range, preserving only its direction."""
    scale = 127 / np.maximum(np.abs(vectors).max(axis=1, keepdims=True), 1e-9)
    return np.asarray(np.rint(vectors * scale), np.int8)


def compute_norms(rows: NDArray[Any]) -> FloatArray:
    floats = rows.astype(np.float32, copy=False)
    result: FloatArray = np.sqrt(np.einsum("ij,ij->i", floats, floats)) + np.float32(1e-9)
    return result


def normalize_rows(rows: NDArray[Any]) -> FloatArray:
    result: FloatArray = rows / compute_norms(rows)[:, None]
    return result


def ensure_capacity(array: NDArray[Any], size: int) -> NDArray[Any]:
    """Return `array`, or a zero-padded copy if it is shorter than `size`. Unwritten pages use no memory."""
    if size <= len(array):
        return array
    resized = np.zeros((size * 3 // 2, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized


class VectorRows:
    """Append-only vector storage. Saved rows are memory-mapped; newer rows are held in memory."""

    def __init__(self, model: str = "", width: int = 0) -> None:
        self.model, self.width = model, width
        self.revision = 0
        self.count = 0
        self.item_slots = np.empty(0, np.int32)  # the slot of each row's item
        self.norms: FloatArray = np.empty(0, np.float32)
        self.unit_vector_sum = np.zeros(width)
        self.set_mapped_rows(np.empty((0, width), np.int8))
        self._sign_blocks: list[Any] = []
        self._packed_row_count = 0

    def set_mapped_rows(self, mapped_rows: NDArray[np.int8]) -> None:
        """Replace all rows with the file-backed `mapped_rows`."""
        self._saved_rows, self._recent_rows = mapped_rows, np.empty((0, self.width), np.int8)
        self.count = len(mapped_rows)

    @property
    def nbytes(self) -> int:
        return self.count * (self.width + self.width // 8 + 8)

    @property
    def mean(self) -> FloatArray:
        return (self.unit_vector_sum / (self.count + _MEAN_PRIOR)).astype(np.float32)

    def append_rows(self, rows: NDArray[np.int8], item_slots: IndexArray) -> None:
        start, end, saved_count = self.count, self.count + len(rows), len(self._saved_rows)
        self._recent_rows = ensure_capacity(self._recent_rows, end - saved_count)
        self.item_slots, self.norms = ensure_capacity(self.item_slots, end), ensure_capacity(self.norms, end)
        self._recent_rows[start - saved_count : end - saved_count] = rows
        self.item_slots[start:end], self.norms[start:end] = item_slots, compute_norms(rows)
        self.unit_vector_sum += np.einsum("i,ij->j", 1 / self.norms[start:end], rows.astype(np.float32))
        self.count = end

    def iter_segments(self) -> Iterator[NDArray[np.int8]]:
        yield self._saved_rows
        yield self._recent_rows[: self.count - len(self._saved_rows)]

    def get_rows(self, rows: IndexArray) -> NDArray[np.int8]:
        saved_count = len(self._saved_rows)
        if not saved_count:
            return self._recent_rows.take(rows, axis=0)
        result = self._saved_rows.take(rows, axis=0, mode="clip")
        if len(recent_indexes := np.flatnonzero(rows >= saved_count)):
            result[recent_indexes] = self._recent_rows[rows[recent_indexes] - saved_count]
        return result

    def compute_dot_products(self, query_vectors: FloatArray, rows: IndexArray) -> FloatArray:
        """Return the dot products of `query_vectors` with `rows` normalized to unit length."""
        if not len(rows):
            return np.empty((len(query_vectors), 0), np.float32)
        quantized_queries = quantize_vectors(query_vectors)
        products = np.asarray(
            numkong.cdist(quantized_queries, self.get_rows(rows), metric="dot", out_dtype="float32")
        )
        result: FloatArray = (
            products
            * (compute_norms(query_vectors) / compute_norms(quantized_queries))[:, None]
            / self.norms[rows]
        )
        return result

    def compute_sign_distances(self, query_vector: FloatArray) -> NDArray[np.uint32]:
        """Return the Hamming distance between the sign bits of `query_vector` and those of each row."""
        if self._packed_row_count < self.count:
            del self._sign_blocks[self._packed_row_count // _BLOCK_ROWS :]
            for start in range(len(self._sign_blocks) * _BLOCK_ROWS, self.count, _BLOCK_ROWS):
                block = self.get_rows(np.arange(start, min(start + _BLOCK_ROWS, self.count)))
                self._sign_blocks.append(numkong.hammings_pack(np.packbits(block > 0, axis=1), dtype="uint1"))
            self._packed_row_count = self.count
        signs = np.packbits(query_vector > 0)[None]
        return np.concatenate(
            [np.asarray(numkong.hammings_packed(signs, block))[0] for block in self._sign_blocks]
        )


def find_smallest_indexes(distances: NDArray[np.uint32], count: int) -> IndexArray:
    """Return the indexes of about `count` smallest `distances`.

    The threshold is estimated from a sample, which avoids a sort.
    """
    sample = distances[::_SAMPLE_STRIDE]
    rank = count // _SAMPLE_STRIDE
    if rank >= len(sample):
        return np.arange(len(distances))
    return np.flatnonzero(distances <= np.partition(sample, rank)[rank])
