"""Text to vectors: an ONNX model by default, or sentence-transformers, or a remote endpoint.

Each backend imports its libraries when it is loaded, since most commands need none of them.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from memoryd.core.config import MULTILINGUAL_MODEL, EmbeddingSettings, Settings
from memoryd.core.errors import InvalidInputError, UnavailableError, describe_missing_extra
from memoryd.core.text import collapse_whitespace

FloatArray = NDArray[np.float32]

DEFAULT_MODELS = {
    "onnx": "Xenova/all-MiniLM-L6-v2",
    "sentence-transformers": "sentence-transformers/all-MiniLM-L6-v2",
    "remote": "",
}
# Commits of the models that memoryd selects itself, so that an upstream change cannot alter the vectors.
MODEL_REVISIONS = {
    DEFAULT_MODELS["onnx"]: "751bff37182d3f1213fa05d7196b954e230abad9",
    DEFAULT_MODELS["sentence-transformers"]: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL_MODEL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}
_MAX_TOKENS = 256
_QUERY_TIMEOUT_SECONDS = 2
_BATCH_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class QueryVectors:
    text_vector: FloatArray
    word_vectors: FloatArray  # one contextual vector per word; empty if the backend has none


class Embedder(Protocol):
    """Converts text to unit-length vectors. Failures raise `UnavailableError`."""

    name: str
    width: int

    def embed(self, texts: Sequence[str]) -> FloatArray: ...

    def embed_query(self, text: str) -> FloatArray:
        return self.embed_words(text.split()).text_vector

    def embed_words(self, words: Sequence[str]) -> QueryVectors:
        vectors = self.embed([" ".join(words)])
        return QueryVectors(vectors[0], vectors[:0])


def get_embedder_name(settings: EmbeddingSettings) -> str:
    model = settings.model or DEFAULT_MODELS[settings.backend] or settings.base_url
    return f"{settings.backend}:{model}"


def _normalize_vectors(vectors: FloatArray) -> FloatArray:
    result: FloatArray = vectors / (
        np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True)) + np.float32(1e-9)
    )
    return result


def _resolve_model_file(model: str, file_name: str, download: bool) -> str:
    if Path(model).is_dir():
        return str(Path(model, file_name))
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = MODEL_REVISIONS.get(model)
    if isinstance(cached_path := try_to_load_from_cache(model, file_name, revision=revision), str):
        return cached_path
    if not download:
        raise UnavailableError(f"The embedder {model} is not downloaded yet; `memoryd run` fetches it.")
    from memoryd.llm.http import configure_hub_client

    configure_hub_client()
    return hf_hub_download(model, file_name, revision=revision)


class OnnxEmbedder(Embedder):
    """A mean-pooled model. Texts run one at a time: padding would cost more than batching saves."""

    def __init__(self, name: str, model: str, download: bool) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()  # for Windows builds, which report through ETW
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # leave other cores for chat requests
        weights_path = _resolve_model_file(model, "onnx/model_quantized.onnx", download)
        self._session = onnxruntime.InferenceSession(
            weights_path, options, providers=["CPUExecutionProvider"]
        )
        self._input_names = {model_input.name for model_input in self._session.get_inputs()}
        tokenizer = Tokenizer.from_file(_resolve_model_file(model, "tokenizer.json", download))
        tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()
        self._start_token_id, self._end_token_id = self._tokenizer.encode("").ids
        self.name, self.width = name, self._run_model([]).shape[1]

    def embed(self, texts: Sequence[str]) -> FloatArray:
        means = [self._run_model(self._tokenize_text(text)).mean(axis=0) for text in texts]
        return _normalize_vectors(np.array(means, np.float32).reshape(-1, self.width))

    def embed_words(self, words: Sequence[str]) -> QueryVectors:
        word_token_ids = [self._tokenize_text(word) for word in words]
        token_vectors = self._run_model(list(chain.from_iterable(word_token_ids)))
        pooling, start = np.zeros((len(words), len(token_vectors)), np.float32), 1
        for row, ids in zip(pooling, word_token_ids, strict=True):
            row[start : start + len(ids)] = 1
            start += len(ids)
        return QueryVectors(
            _normalize_vectors(token_vectors.sum(axis=0)),
            _normalize_vectors(np.einsum("wt,td->wd", pooling, token_vectors)),
        )

    def _tokenize_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _run_model(self, token_ids: list[int]) -> FloatArray:
        ids = np.array([[self._start_token_id, *token_ids[:_MAX_TOKENS], self._end_token_id]], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        states: FloatArray = self._session.run(None, {name: feed[name] for name in self._input_names})[0][0]
        return states


class SentenceTransformersEmbedder(Embedder):
    def __init__(self, name: str, model: str, download: bool) -> None:
        try:
            import torch
            from sentence_transformers import SentenceTransformer
            from transformers.utils import logging
        except ImportError:
            raise UnavailableError(describe_missing_extra("sentence-transformers")) from None
        from memoryd.llm.http import configure_hub_client

        configure_hub_client()
        logging.disable_progress_bar()
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // 2))  # leave other cores for chat requests
        self._model = SentenceTransformer(
            model, device="cpu", revision=MODEL_REVISIONS.get(model), local_files_only=not download
        )
        self.name, self.width = name, self.embed([""]).shape[1]

    def embed(self, texts: Sequence[str]) -> FloatArray:
        return _normalize_vectors(
            np.asarray(self._model.encode(list(texts), show_progress_bar=False), np.float32)
        )


class _InputRejectedError(UnavailableError):
    """The endpoint rejected the request, possibly because of the input text."""


class RemoteEmbedder(Embedder):
    def __init__(self, name: str, settings: EmbeddingSettings) -> None:
        from memoryd.llm.http import create_client

        if not settings.base_url:
            raise UnavailableError("The remote embedder has no address; set embedding.base_url.")
        try:
            self._client = create_client(settings.base_url, settings.api_key)
        except InvalidInputError as error:
            raise UnavailableError(str(error)) from None
        weakref.finalize(self, self._client.close)
        self._model = {"model": settings.model} if settings.model else {}
        self.name, self.width = name, 0
        self.width = self._request_embeddings(["hello"], _QUERY_TIMEOUT_SECONDS).shape[1]

    def embed(self, texts: Sequence[str]) -> FloatArray:
        try:
            return self._request_embeddings(texts, _BATCH_TIMEOUT_SECONDS)
        except _InputRejectedError:
            if len(texts) > 1:
                return np.vstack([self.embed([text]) for text in texts])
            # If a probe succeeds, return a zero vector: this text gets keyword search only and blocks no
            # others.
            return np.zeros_like(self._request_embeddings(["hello"], _QUERY_TIMEOUT_SECONDS))

    def embed_words(self, words: Sequence[str]) -> QueryVectors:
        vectors = self._request_embeddings([" ".join(words)], _QUERY_TIMEOUT_SECONDS)
        return QueryVectors(vectors[0], vectors[:0])

    def _request_embeddings(self, texts: Sequence[str], timeout: float) -> FloatArray:
        import httpx

        try:
            response = self._client.post(
                "embeddings", json=self._model | {"input": list(texts)}, timeout=timeout
            )
            rows = sorted(response.raise_for_status().json()["data"], key=lambda row: row.get("index", 0))
            vectors = np.array([row["embedding"] for row in rows], np.float32).reshape(len(rows), -1)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            error_class = _InputRejectedError if status in (400, 413, 422) else UnavailableError
            raise self._build_error(f"it answered {status}", error_class) from None
        except httpx.HTTPError as error:
            raise self._build_error(f"it cannot be reached ({type(error).__name__})") from None
        except ValueError, LookupError, TypeError, AttributeError:
            raise self._build_error("its reply holds no embeddings") from None
        if vectors.shape != (len(texts), self.width or vectors.shape[1]) or not np.isfinite(vectors).all():
            raise self._build_error("its vectors do not fit the request")
        return _normalize_vectors(vectors)

    def _build_error(
        self, reason: str, error_class: type[UnavailableError] = UnavailableError
    ) -> UnavailableError:
        return error_class(f"The embedding endpoint failed: {reason}. Check the [embedding] settings.")


def load_embedder(settings: Settings, download: bool = True) -> Embedder:
    embedding_settings = settings.embedding
    name = get_embedder_name(embedding_settings)
    model = embedding_settings.model or DEFAULT_MODELS[embedding_settings.backend]
    if embedding_settings.backend == "remote":
        return RemoteEmbedder(name, embedding_settings)
    embedder_class = OnnxEmbedder if embedding_settings.backend == "onnx" else SentenceTransformersEmbedder
    try:
        return embedder_class(name, model, download)
    except UnavailableError:
        raise
    except Exception as error:  # the hub, the tokenizer and the runtimes share no base class
        reason = collapse_whitespace(str(error)).partition(". ")[0][:200]
        raise UnavailableError(
            f"Cannot load the embedder {model}: {reason}. Check the network and embedding.model."
        ) from error
