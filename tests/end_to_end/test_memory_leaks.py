import ctypes
import gc
import platform
import statistics

import psutil
import pytest
import torch

TOKENS_PER_CALL = 200
CALLS_PER_WINDOW = 10
WINDOW_COUNT = 5
MAX_BYTES_PER_TOKEN = 200  # one row of logits is three times that
MAX_OBJECTS_PER_WINDOW = 10
MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallinfo2 needs glibc")


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in MALLINFO_FIELDS.split()]


def measure_usage():
    """Return resident bytes, allocated bytes and Python objects. A leak can fill free pages that are still resident."""
    gc.collect()
    get_malloc_info = ctypes.CDLL(None).mallinfo2
    get_malloc_info.restype = MallocInfo
    heap = get_malloc_info()
    return psutil.Process().memory_info().rss, heap.uordblks + heap.hblkhd, len(gc.get_objects())


def measure_growth(model, **options):
    """Return the median growth of a window of calls: bytes for each token, and Python objects.

    The allocator's heap grows in a few steps and then levels off, whereas a leak grows in every window.
    """

    def generate(prompt_lengths):
        for length in prompt_lengths:
            prompt = torch.randint(3, 100, (1, length))
            limits = {"min_new_tokens": TOKENS_PER_CALL, "max_new_tokens": TOKENS_PER_CALL}
            assert (
                model.generate(prompt, do_sample=True, pad_token_id=0, **limits, **options).shape[1] > TOKENS_PER_CALL
            )

    generate((55, 2, 1))  # builds each variant of the program, and the largest workspace
    samples = [measure_usage()]
    for window in range(WINDOW_COUNT):
        generate(range(1 + window, 51, 50 // CALLS_PER_WINDOW))
        samples.append(measure_usage())
    *byte_growths, object_growth = map(statistics.median, torch.tensor(samples).diff(dim=0).T.tolist())
    return max(byte_growths) / (CALLS_PER_WINDOW * TOKENS_PER_CALL), object_growth


@pytest.mark.parametrize(
    "model_type", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_moe", "gpt_oss", "t5"))]
)
def test_ten_thousand_tokens_leak_nothing(build_parity, model_type):
    bytes_per_token, objects_per_window = measure_growth(build_parity(model_type).model)
    assert bytes_per_token < MAX_BYTES_PER_TOKEN
    assert objects_per_window < MAX_OBJECTS_PER_WINDOW


def test_leaked_logits_are_detected(build_parity):
    leaked = []

    def leak_scores(input_ids, scores):
        leaked.append(scores.clone())
        return scores

    bytes_per_token, objects_per_window = measure_growth(build_parity("llama").model, logits_processor=[leak_scores])
    assert bytes_per_token > MAX_BYTES_PER_TOKEN
    assert objects_per_window > MAX_OBJECTS_PER_WINDOW
