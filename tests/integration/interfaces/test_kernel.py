"""Progress bars and interrupts in a real Jupyter kernel."""

import time

import pytest
from jupyter_client.manager import start_new_kernel

SLOW_FIT_CODE = """
import threading, time, numpy as np, dask.array as da, dimred_dask as dr
read_log = []
def read_slowly(block):
    time.sleep(0.05)
    read_log.append(1)
    return block
X = da.random.default_rng(0).random(({chunk_count} * 300_000, 2), chunks=(300_000, 2))
model = dr.PCA(1, workers=2).fit(X.map_blocks(read_slowly, meta=np.empty((0, 0))))
"""


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel()
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def execute_code(client, code, on_first_progress=None):
    """Run `code` in the kernel, and return the contents of its reply and its output messages."""
    messages = []
    has_progress = False

    def handle_output(message):
        nonlocal has_progress
        messages.append(message["content"])
        if not has_progress and "<progress" in str(message["content"].get("data")):
            has_progress = True
            if on_first_progress is not None:
                on_first_progress()

    reply = client.execute_interactive(code, output_hook=handle_output, timeout=120)
    return reply["content"], messages


@pytest.mark.long
def test_progress_bar_is_displayed_and_then_cleared(kernel):
    _, client = kernel
    reply, messages = execute_code(client, SLOW_FIT_CODE.format(chunk_count=30))
    display_data = [message["data"] for message in messages if "data" in message]
    assert reply["status"] == "ok"
    assert any("<progress" in data.get("text/html", "") for data in display_data)
    assert display_data[-1] == {"text/plain": ""}


@pytest.mark.long
def test_interrupt_stops_reading_and_leaves_the_kernel_usable(kernel):
    manager, client = kernel
    code = SLOW_FIT_CODE.format(chunk_count=5000)
    reply, _ = execute_code(client, code, on_first_progress=manager.interrupt_kernel)
    assert reply["ename"] == "KeyboardInterrupt"

    execute_code(client, "read_count = len(read_log)")
    time.sleep(0.3)
    code = "assert read_count == len(read_log) < 2500; dr.PCA(1).fit(np.eye(3))"
    reply, _ = execute_code(client, code)
    assert reply["status"] == "ok"
