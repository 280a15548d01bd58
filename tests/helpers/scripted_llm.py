"""An OpenAI-compatible server on a free local port that returns scripted replies.

    with ScriptedLlm() as llm:
        llm.queue_replies({"facts": []}, "plain text", Reply(status=429, headers={"Retry-After": "3"}))
        llm.respond = lambda request: {"facts": []}  # used when the queue is empty
        ...  # point the code under test at llm.url
        assert "Aela" in llm.requests[0].user

A reply is a string (the content), a dict or list (the content, as JSON) or a `Reply`. It is streamed
if the request sets `stream`. If no reply is scripted, the server returns HTTP 500.
"""

import json
import re
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Reply:
    content: Any = ""
    status: int = 200
    finish_reason: str | None = "stop"
    message: dict = field(default_factory=dict)  # extra message fields, such as refusal or tool_calls
    usage: tuple[int, int] | None = (100, 20)
    headers: dict = field(default_factory=dict)
    body: Any = None  # replaces the completion: bytes are sent unchanged, other values as JSON
    chunks: list[bytes] | None = None  # raw chunks of a streamed response
    delay: float = 0  # seconds before the first byte
    hold: threading.Event | None = None  # the response is blocked until this event is set
    hold_after_first: threading.Event | None = None  # blocks a stream after its first chunk
    chunk_delay_seconds: float = 0  # delay between the bytes of a body or the chunks of a stream
    drop_connection: bool = False  # close the connection without a response
    truncate_body: bool = False  # close the connection in the middle of the body


def build_error_reply(status, message="scripted failure", headers=None, **fields):
    return Reply(status=status, body={"error": {"message": message, **fields}}, headers=headers or {})


def build_hanging_reply():
    """Return a reply that is never sent, so that the client times out or cancels."""
    return Reply(hold=threading.Event())


@dataclass
class Request:
    path: str
    headers: dict  # names in lower case
    body: Any
    response_body: bytes = b""  # the bytes sent so far
    disconnected: threading.Event = field(default_factory=threading.Event)  # set if the client disconnects

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def system(self):
        return next((m["content"] for m in self.messages if m["role"] == "system"), "")

    @property
    def user(self):
        return next(m["content"] for m in reversed(self.messages) if m["role"] == "user")

    @property
    def name(self):
        """The name of the response schema, which identifies the job."""
        return self.body.get("response_format", {}).get("json_schema", {}).get("name")


def encode_event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def encode_delta(finish_reason=None, index=0, **fields):
    choice = {"index": index, "delta": fields, "finish_reason": finish_reason}
    return encode_event({"id": "scripted", "object": "chat.completion.chunk", "choices": [choice]})


def _get_content(reply):
    return json.dumps(reply.content) if isinstance(reply.content, dict | list) else reply.content


def _build_stream_chunks(reply):
    word_chunks = [
        encode_delta(content=word) for word in re.findall(r"\s*\S+|\s+", _get_content(reply) or "")
    ]
    first_chunk = encode_delta(role="assistant", content=None, **reply.message)
    return [first_chunk, *word_chunks, encode_delta(reply.finish_reason), b"data: [DONE]\n\n"]


def _build_body(reply):
    if reply.body is not None:
        return reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
    if reply.status != 200:
        return _build_body(build_error_reply(reply.status))
    message = {"role": "assistant", "content": _get_content(reply), **reply.message}
    choice = {"index": 0, "message": message, "finish_reason": reply.finish_reason}
    body = {"id": "scripted", "object": "chat.completion", "model": "scripted", "choices": [choice]}
    if reply.usage:
        body["usage"] = {"prompt_tokens": reply.usage[0], "completion_tokens": reply.usage[1]}
    return json.dumps(body).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        self.server.llm._connections.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.llm._connections.discard(self.connection)

    def _build_request(self, body):
        return Request(self.path, {name.lower(): value for name, value in self.headers.items()}, body)

    def do_GET(self):
        llm, request = self.server.llm, self._build_request(None)
        llm.lookups.append(request)
        models = [{"id": model} if isinstance(model, str) else model for model in llm.models]
        pages = {"/v1/models": Reply(body={"object": "list", "data": models}), **llm.pages}
        self._send_reply(request, pages.get(self.path, build_error_reply(404, "no such page")))

    def do_POST(self):
        request = self._build_request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self._send_reply(request, self.server.llm._get_next_reply(request))

    def _wait_while_connected(self, request, seconds=0.0, event=None):
        """Wait for `seconds` and until `event` is set.

        Raise ConnectionAbortedError if the client disconnects.
        """
        deadline = time.monotonic() + seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0 or (event and not event.is_set()):
            if select.select(
                [self.connection], [], [], min(remaining_seconds, 0.01) if remaining_seconds > 0 else 0.01
            )[0]:
                request.disconnected.set()
                raise ConnectionAbortedError

    def _send_reply(self, request, reply):
        self._wait_while_connected(request, reply.delay, reply.hold)
        self.close_connection = reply.drop_connection or reply.truncate_body
        if reply.drop_connection:
            return
        is_stream_requested = (
            (request.body or {}).get("stream") and reply.status == 200 and reply.body is None
        )
        is_streamed = reply.chunks is not None or is_stream_requested
        if is_streamed:
            parts = _build_stream_chunks(reply) if reply.chunks is None else reply.chunks
            headers = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        else:
            body = _build_body(reply)
            parts = (
                [body[i : i + 1] for i in range(len(body))]
                if reply.chunk_delay_seconds or reply.truncate_body
                else [body]
            )
            headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        self.send_response(reply.status)
        for name, value in (headers | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        for index, part in enumerate(parts[: len(parts) // 2] if reply.truncate_body else parts):
            if index:
                self._wait_while_connected(request, reply.chunk_delay_seconds, reply.hold_after_first)
            request.response_body += part
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part) if is_streamed else part)
        if is_streamed and not reply.truncate_body:
            self.wfile.write(b"0\r\n\r\n")


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class ScriptedLlm:
    def __init__(self, port=0):
        self.requests = []  # every chat request, in order
        self.lookups = []  # every GET request
        self.respond = None
        self.models = ["scripted"]  # model names, or complete /v1/models entries
        self.pages = {}  # path -> Reply, for other GETs
        self._queue = deque()
        self._request_received = threading.Condition()
        self._connections = set()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.llm = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def queue_replies(self, *replies, **fields):
        """Queue `replies`. With `fields`, queue a single `Reply`: `queue_replies("text", delay=1)`."""
        self._queue.extend([Reply(*replies, **fields)] if fields else replies)

    def wait_for(self, count=1, timeout=30):
        """Wait until `count` chat requests have arrived, and return request number `count`."""
        with self._request_received:
            assert self._request_received.wait_for(lambda: len(self.requests) >= count, timeout), (
                f"request {count} did not arrive within {timeout} s"
            )
        return self.requests[count - 1]

    def _get_next_reply(self, request):
        with self._request_received:
            self.requests.append(request)
            self._request_received.notify_all()
            reply = self._queue.popleft() if self._queue else self.respond
        if callable(reply):
            reply = reply(request)
        if reply is None:
            return build_error_reply(500, "no reply was scripted")
        return reply if isinstance(reply, Reply) else Reply(reply)
