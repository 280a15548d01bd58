"""Concurrent load and memory growth. `make soak` runs the load for ten minutes."""

import gc
import itertools
import os
import random
import sqlite3
import statistics
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from fastapi.testclient import TestClient

from memoryd.server.app import create_app
from tests.helpers.extraction import add_messages, build_llm_response
from tests.helpers.processes import TOKEN, Daemon, fetch_rows, wait_until

IS_SOAK_RUN = bool(os.environ.get("SOAK"))
DURATION_SECONDS = 600 if IS_SOAK_RUN else 5
CLIENT_COUNT, SPACE_COUNT = 32, 8
PROXY_PATH = "/v1/chat/completions"
ROUTE_WEIGHTS = {"/v1/messages": 2, "/v1/recall": 6, "/v1/context": 3, PROXY_PATH: 1}
EXTERNAL_INSERT_SQL = (
    "INSERT INTO message (space, role, content) VALUES ('space 0', 'user', 'My cat is Miso')"
)


class LoadGenerator:
    def __init__(self, daemon):
        self.daemon, self.stop_event = daemon, threading.Event()
        self.statuses, self.latencies = set(), defaultdict(list)

    def post(self, path, **body):
        response = self.daemon.http.post(path, json=body, timeout=None)
        self.statuses.add(response.status_code)
        self.latencies[path].append(response.elapsed.total_seconds())

    def run_client(self, client_index):
        rng, space = random.Random(client_index), f"space {client_index % SPACE_COUNT}"
        while not self.stop_event.wait(rng.uniform(0, 0.5)):
            [path] = rng.choices(list(ROUTE_WEIGHTS), list(ROUTE_WEIGHTS.values()))
            attribute = f"thing{rng.randrange(40)}"
            messages = [{"role": "user", "content": f"My {attribute} is value{rng.randrange(3)}"}]
            body = {
                "/v1/messages": {"chat": str(client_index), "messages": messages},
                "/v1/recall": {"query": f"what is my {attribute}?", "k": 5},
                "/v1/context": {"messages": messages, "budget_tokens": 2000},
                PROXY_PATH: {"model": "scripted", "messages": messages, "stream": client_index % 2 == 0},
            }[path]
            self.post(path, space=f"proxied {space}" if path == PROXY_PATH else space, **body)

    def run_sql_writer(self):
        with closing(sqlite3.connect(self.daemon.home.database_path)) as db:  # default busy timeout: 5 s
            while not self.stop_event.wait(0.2):
                start_time = time.perf_counter()
                with db:
                    db.execute(EXTERNAL_INSERT_SQL)
                self.latencies["SQL"].append(time.perf_counter() - start_time)

    def run_consolidations(self):
        for space in itertools.cycle(range(SPACE_COUNT)):
            if self.stop_event.wait(DURATION_SECONDS / 200):
                return
            self.post("/v1/compact", space=f"space {space}")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_concurrent_load_causes_no_errors_or_data_loss(home, llm, embedder):
    llm.respond = lambda request: build_llm_response(request) if request.name else "I see."
    settings = {
        "LLM__BASE_URL": llm.url,
        "LLM__SHARES_GPU": "false",
        "LLM__DAILY_TOKEN_CAP": 0,
        "LEARN__IDLE_SECONDS": 5,
    }
    with Daemon(home, **settings) as daemon, ThreadPoolExecutor(CLIENT_COUNT + 2) as pool:
        load_generator, rss_megabytes = LoadGenerator(daemon), []
        jobs = [pool.submit(load_generator.run_sql_writer), pool.submit(load_generator.run_consolidations)]
        jobs += [pool.submit(load_generator.run_client, client_index) for client_index in range(CLIENT_COUNT)]
        try:
            for _ in range(10):
                time.sleep(DURATION_SECONDS / 10)
                rss_megabytes.append(daemon.get_memory_megabytes())
                llm.requests.clear()
        finally:
            load_generator.stop_event.set()
        for job in jobs:
            job.result()
        pending_count = daemon.get("/v1/status")["pending"]
        proxied_count = len(load_generator.latencies[PROXY_PATH])
        wait_until(lambda: daemon.get("/v1/status")["counters"].get("proxy_recorded") == proxied_count)
        load_generator.post("/v1/compact")
        status = daemon.get("/v1/status")
    print(
        f"\n{DURATION_SECONDS} s: MB at 10% intervals {rss_megabytes}; {pending_count} of "
        f"{status['messages']} messages still pending"
    )
    print(status["counters"])
    for path, latencies in load_generator.latencies.items():
        print(
            f"{path}: {len(latencies)}, median {statistics.median(latencies):.3f} s, longest "
            f"{max(latencies):.2f} s"
        )
    assert load_generator.statuses == {200}
    assert status["problems"] == {}
    assert status["failed"] == 0
    assert not any(word in daemon.log.read_text() for word in ("locked", "_failed", "job_crashed"))
    extracted = fetch_rows(home, "SELECT count(*) FROM message WHERE space LIKE 'space %' AND fact_processed")
    assert extracted == [
        (len(load_generator.latencies["/v1/messages"]) + len(load_generator.latencies["SQL"]),)
    ]
    if IS_SOAK_RUN:  # a short run ends while the caches are still filling
        assert rss_megabytes[-1] <= 1.15 * rss_megabytes[4]


def test_repeated_requests_do_not_leak_memory(open_memory, llm):
    llm.respond = lambda _: "I see."
    memory = open_memory(proxy={"base_url": llm.url})
    add_messages(memory, "My cat is Miso")
    messages = [{"role": "user", "content": "What is my cat called?"}]
    bodies = {
        "/v1/messages": {"space": "never indexed", "messages": messages},
        "/v1/recall": {"query": "What is my cat called?"},
        "/v1/context": {"messages": messages, "budget_tokens": 2000},
        PROXY_PATH: {"model": "scripted", "messages": messages},
    }
    app, headers = create_app(memory, [TOKEN]), {"Authorization": f"Bearer {TOKEN}"}
    with TestClient(app, base_url="http://localhost", headers=headers) as client:

        def count_blocks_after(round_count):
            for _ in range(round_count):
                for path, body in bodies.items():
                    client.post(path, json=body).raise_for_status()
            llm.requests.clear()
            gc.collect()
            return sys.getallocatedblocks()

        warm_block_count = count_blocks_after(20)
        growth = count_blocks_after(50) - warm_block_count
    # Bounded caches add about 10 blocks per round. Retaining one ASGI scope per round adds 50.
    assert growth / 50 < 30
