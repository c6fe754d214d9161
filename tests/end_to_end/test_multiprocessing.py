"""Workers that are forked or spawned, and processes that share a kernel cache."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from hf_lowbit.kernels import ops
from tests.support.parity import run_forward
from tests.support.weights import make_random_weight

TIMEOUT_SECONDS = 300
# With the argument "stall", it writes half of its first kernel to the cache, prints "writing" and sleeps.
WORKER_SCRIPT = """
import pathlib, sys, time, torch
from hf_lowbit.kernels import ops
from tests.support.weights import make_random_weight

def write_half(path, data):
    with open(path, "wb") as file:
        file.write(data[: len(data) // 2])
    print("writing", flush=True)
    time.sleep(1000)

if sys.argv[1] == "stall":
    pathlib.Path.write_bytes = write_half
torch.manual_seed(0)
print(ops.linear(torch.randn(3, 64), make_random_weight(16, 64)).tolist())
"""


def compute_logits_array(model, inputs):
    return run_forward(model, inputs).numpy()


@pytest.fixture
def two_threads():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_forked_child_matches_parent(build_parity, model_type, two_threads):
    model = build_parity(model_type).model
    inputs = {"input_ids": torch.randint(3, 100, (4, 100))}
    expected = run_forward(model, inputs)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(compute_logits_array(model, inputs)))  # inherited, not pickled
    child.start()
    try:
        assert receiver.poll(TIMEOUT_SECONDS)
        torch.testing.assert_close(torch.from_numpy(receiver.recv()), expected, atol=0.02, rtol=0)
    finally:
        child.kill()
        child.join()
    assert torch.equal(run_forward(model, inputs), expected)


@pytest.mark.slow
def test_spawned_worker_matches_parent(build_parity):
    """Sending a model moves its tensors to shared memory, which invalidates cached data pointers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for parity in map(build_parity, ("llama", "gpt_oss", "t5")):
            expected = run_forward(parity.model, parity.inputs)
            parity.assert_close(
                "spawned", pool.submit(run_forward, parity.model, parity.inputs).result(TIMEOUT_SECONDS), expected, 0.01
            )
            assert torch.equal(run_forward(parity.model, parity.inputs), expected)


@pytest.mark.slow
def test_kernel_cache_survives_killed_writer(tmp_path):
    def start_worker(mode):
        return subprocess.Popen(
            [sys.executable, "-c", WORKER_SCRIPT, mode],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"HF_LOWBIT_CACHE": str(tmp_path)},
            stdout=subprocess.PIPE,
            text=True,
        )

    workers = [start_worker("stall")]
    try:
        assert workers[0].stdout.readline() == "writing\n"
        workers[0].kill()
        workers += [start_worker("run"), start_worker("run")]
        first, second = (worker.communicate(timeout=TIMEOUT_SECONDS)[0] for worker in workers[1:])
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    torch.manual_seed(0)
    assert first == second == f"{ops.linear(torch.randn(3, 64), make_random_weight(16, 64)).tolist()}\n"
