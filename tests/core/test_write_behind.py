import threading

from memoryd.core.write_behind import WriteBehindQueue


def test_writes_run_in_order_and_continue_after_failure():
    queue, written = WriteBehindQueue("test"), []
    for write in (lambda: written.append(1), lambda: 1 / 0, lambda: written.append(2)):
        queue.submit_write(write)
    queue.close()
    assert written == [1, 2]


def test_close_cancels_writes_that_have_not_started_by_timeout():
    queue, unblocked = WriteBehindQueue("test"), threading.Event()
    queue.submit_write(lambda: unblocked.wait(30), key="blocked")
    queue.submit_write(lambda: None, key="queued")
    pending_writes = queue.get_pending_writes()
    queue.close(timeout_seconds=0)
    unblocked.set()
    assert list(pending_writes.values()) == ["blocked", "queued"]
    assert list(pending_writes)[-1].cancelled()
