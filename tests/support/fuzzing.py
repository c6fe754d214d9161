"""Random mutations of configs and tensors, and resource limits for fuzz tests."""

import copy
import os
import signal
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch

FUZZ_ITERATIONS = int(os.environ.get("HF_LOWBIT_FUZZ", 2000))
VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 4, 8, 16, 31, 64, 2**24, 2**31, 10**30, -(10**30), 4.0, float("nan")),
    *("", "4", "gemv", "gptq", "gptq_v2", "awq", "fp8", "channel", "gptqmodel:7.0.0", "re:(", "\x1b[2J"),
    *([], [0], [-1, -1], [1, 10**9], [[]], {}, {"bits": 8}, {"(": {}}, {".*": 3}, {"a{99999999}": {}}),
]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.double]


def mutate_config(rng, node):
    """Delete or replace one random element of the nested dict or list `node`, in place."""
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8:
        mutate_config(rng, node[key])
    elif rng.random() < 0.15 and len(node) > 1:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(VALUES))


def mutate_tensor(rng, tensor):
    """Return `tensor` with a different dtype, a different shape, or up to four overwritten bytes."""
    mutation_index = rng.randrange(7)
    if mutation_index == 0 or not tensor.ndim or not tensor.numel():
        return tensor.to(rng.choice(DTYPES))
    if mutation_index == 1:
        axis = rng.randrange(tensor.ndim)
        return tensor.narrow(axis, 0, rng.randrange(tensor.shape[axis]))
    if mutation_index == 2:
        return rng.choice([tensor[None], tensor[0], tensor.flatten(), tensor.transpose(0, -1), torch.cat([tensor] * 2)])
    data = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    for _ in range(rng.randint(1, 4)):
        data[rng.randrange(len(data))] = rng.choice([0, 0x7F, 0xFF, ord("9"), rng.randrange(256)])
    return tensor if tensor.dtype == torch.bool else data.view(tensor.dtype).view(tensor.shape)


@contextmanager
def limit_resources(cpu_seconds=10, additional_bytes=1 << 30):
    """On Linux, fail if the body uses more than `cpu_seconds` of CPU time or `additional_bytes` of memory."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    previous_handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"exceeded {cpu_seconds} s of CPU time"))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + additional_bytes, hard_limit))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))
        signal.signal(signal.SIGPROF, previous_handler)
