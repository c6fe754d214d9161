import os
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

ROOT = Path(__file__).resolve().parents[1]
# Path prefixes of the tests of the multithreaded CPU kernels. A parallel run executes them last, in one worker.
MULTITHREADED_TESTS = (
    "tests/kernels/cpu/test_matmul.py",
    "tests/runtime/test_decoders.py",
    "tests/generation/test_decode_loop.py",
    "tests/runtime/test_layers.py",
)
MAX_WORKER_COUNT = 8
pytest_plugins = ["tests.support.checkpoint_fixtures", "tests.support.parity_fixtures"]

# For `tests.support` and `benchmarks`. It comes last so that an installed hf_lowbit takes precedence over the source.
sys.path.append(str(ROOT))
# Subprocesses do not inherit pytest's `filterwarnings`.
os.environ["PYTHONWARNINGS"] = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), "error:hf-lowbit"]))
constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer that is made
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported, which Transformers may do


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Run the default suite in pytest-xdist workers. A selection by path, `-k` or `-m` runs in this process."""
    options = config.option
    if hasattr(config, "workerinput") or not config.pluginmanager.has_plugin("xdist"):
        return
    is_default_suite = not options.file_or_dir and not options.keyword and options.markexpr == "not slow"
    if is_default_suite and options.numprocesses is None:
        options.numprocesses = "logical"
        options.maxprocesses = options.maxprocesses or MAX_WORKER_COUNT


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Limit each worker and its subprocesses to one thread."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["thread_count"] = max(2, torch.get_num_threads())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Schedule whole files in collection order, with all of `MULTITHREADED_TESTS` as one work unit."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduler(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "multithreaded" if nodeid.startswith(MULTITHREADED_TESTS) else super()._split_scope(nodeid)

    config.option.loadscopereorder = False
    return Scheduler(config, log)


def pytest_collection_modifyitems(items):
    if missing_paths := [path for path in MULTITHREADED_TESTS if not (ROOT / path).exists()]:
        raise pytest.UsageError(f"MULTITHREADED_TESTS in tests/conftest.py lists missing paths: {missing_paths}")
    items.sort(key=lambda item: item.nodeid.startswith(MULTITHREADED_TESTS))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if hasattr(item.config, "workerinput") and item.nodeid.startswith(MULTITHREADED_TESTS):
        torch.set_num_threads(item.config.workerinput["thread_count"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def fast_interpreter(monkeypatch):
    """Triton's interpreter patches `triton.language` on every call of a device function. Once is enough."""
    if torch.cuda.is_available():
        return
    from triton.runtime.interpreter import InterpretedFunction

    original_call = InterpretedFunction.__call__
    patched_modules = set()

    def call_function(function, *args, **kwargs):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*args, **kwargs)
        patched_modules.add(function.fn.__module__)
        return original_call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_function)


@pytest.fixture(scope="session")
def shared():
    """The optional directory of large test data, a sibling of the checkout."""
    directory = ROOT.parent / "shared"
    if not directory.is_dir():
        pytest.skip("no ../shared directory")
    return directory
