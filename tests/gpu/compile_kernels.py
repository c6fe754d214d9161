"""Compile the backend's launches for GPUs that are not present. Prints one JSON line per kernel.

It runs as a separate program, because a process that interprets Triton cannot compile it.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from hf_lowbit.formats import BlockedWeight, Layout
from hf_lowbit.kernels import ir
from hf_lowbit.kernels.gpu import backend
from hf_lowbit.kernels.gpu.matmul import dequantize, gemm
from hf_lowbit.kernels.gpu.matmul.problem import MatmulProblem
from hf_lowbit.kernels.gpu.rowwise import Prologue, apply_prologue
from hf_lowbit.kernels.gpu.specialization import DeviceProperties, get_nvidia_properties, specialize_layout
from tests.gpu.attention_graph import add_attention_layer
from tests.support.ir_graphs import GraphCase, make_number
from tests.support.weights import ENCODINGS, EQUALIZED_LAYOUT_FIELDS


def make_nvidia_target(capability, multiprocessor_count):
    gpu = get_nvidia_properties(capability // 10, multiprocessor_count)
    return GPUTarget(backend="cuda", arch=capability, warp_size=32), gpu


TARGETS = {
    "sm_70": make_nvidia_target(70, 80),
    "sm_75": make_nvidia_target(75, 40),
    "sm_80": make_nvidia_target(80, 108),
    "sm_89": make_nvidia_target(89, 128),
    "sm_90": make_nvidia_target(90, 132),
    "sm_100": make_nvidia_target(100, 148),
    "sm_120": make_nvidia_target(120, 170),
    "gfx942": (
        GPUTarget(backend="hip", arch="gfx942", warp_size=64),
        DeviceProperties(multiprocessor_count=304, has_tensor_cores=True),
    ),
}


class StubDriver:
    """The part of a driver that Triton needs to specialize and compile a launch."""

    def __init__(self, target):
        self.get_current_device = lambda: target
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: TARGETS[target][0]


def set_target(target, callback):
    """Make every later launch compile for `target` and pass the compiled kernel to `callback`."""
    triton.runtime.driver.set_active(StubDriver(target))
    for module in (backend, dequantize):
        module.get_device_properties = lambda device: TARGETS[target][1]
    JITFunction.__getitem__ = lambda kernel, grid: lambda *a, **k: callback(kernel.warmup(*a, grid=grid, **k))
    torch._int_mm = lambda left, right: torch.empty(len(left), right.shape[1], dtype=torch.int32)
    CompiledKernel.__getitem__ = lambda kernel, grid: lambda *args: callback(kernel)


def make_weight(row_count, column_count, encoding="uniform4", **options):
    layout = Layout(rows=row_count, columns=column_count, encoding=ENCODINGS[encoding], **options)
    return BlockedWeight(layout=layout, data=torch.empty(layout.shape, dtype=torch.uint8))


def make_input(token_count, column_count=4096, dtype=torch.bfloat16):
    return torch.empty(token_count, column_count, dtype=dtype)


def launch_graph(case):
    backend.create_runner(case.graph).run(case.arguments.create_call())


def launch_attention(token_count, dtype, head_dim=128, softcap=0.0, has_all_options=False):
    case = GraphCase(torch.device("cpu"), 1, token_count, dtype)
    case.arguments.key_masks = [None]
    positions = {"stop": 1}
    options = {}
    if has_all_options:
        case.arguments.score_terms = [case.make_tensor(1, 1, 1, 1), case.make_tensor(1, 1, 1, 1, dtype=torch.bool)]
        positions = {}
        options = {"is_causal": False, "sinks": case.make_tensor(8), "score_terms": (0, 1)}
    add_attention_layer(case, 8, 2, head_dim, positions, key_mask=0, softcap=softcap, **options)
    launch_graph(case)


def launch_recurrences(token_count, dtype):
    case = GraphCase(torch.device("cpu"), 1, token_count, dtype)
    convolution = {"weight": case.make_tensor(256, 1, 4), "bias": None, "applies_silu": True}
    state_index = case.add_state(256, 4, dtype=dtype)
    x = case.add_node(ir.CausalConvolution, 256, input=case.add_rows(256), state_index=state_index, **convolution)
    gates = case.apply("softplus", case.add_rows(2))
    shared = {"queries": x, "keys": x, "log_decay": gates, "state_index": case.add_state(2, 128, 128)}
    case.set_outputs(
        case.add_node(ir.DeltaRule, 256, values=x, beta=gates, key_head_count=2, normalizes_keys=True, **shared),
        case.add_node(ir.SelectiveScan, 256, input=x, group_count=2, **shared),
    )
    launch_graph(case)


def launch_router(dtype):
    """Launch generated kernels that call every device function."""
    case = GraphCase(torch.device("cpu"), 1, 1, dtype)
    x = case.add_node(ir.DenseMatmul, 128, input=case.add_rows(2048), weight=case.make_tensor(128, 2048))
    for name in ir.FUNCTIONS:
        if name not in ("sin", "cos"):  # their exact argument reduction uses the stack
            x = case.apply(name, *[x] * (3 if name == "where" else 2 if name in ir.BINARY_FUNCTIONS else 1))
    _, indices = case.add_node(ir.TopK, 6, 6, input=x, group_size=128, k=6)
    case.set_outputs(
        case.add_node(ir.Gather, 6, input=x, indices=indices),
        case.add_node(ir.Scatter, 128, input=x, indices=indices, updates=make_number(-torch.inf, 6)),
        case.add_node(ir.DenseLookup, 600, indices=indices, table=case.make_tensor(128, 100)),
    )
    launch_graph(case)


def launch_kernels(dtype):
    """Launch every kernel once, at Llama-3.1-8B's hidden size."""
    qkv = [make_weight(row_count, 4096, **EQUALIZED_LAYOUT_FIELDS) for row_count in (4096, 1024, 1024)]
    norm = Prologue(name="norm", operand=make_input(1, dtype=dtype)[0], epsilon=1e-5)
    backend.linear_many(make_input(1, dtype=dtype), qkv, [norm.operand] * 3, norm)
    backend.expert_linear(
        make_input(1, dtype=dtype), make_weight(64, 4096, experts=2, **EQUALIZED_LAYOUT_FIELDS), torch.arange(1)
    )
    x = make_input(8, dtype=dtype)
    gpu = backend.get_device_properties(None)
    spec = specialize_layout(qkv[0].layout, gpu)
    problem = MatmulProblem(x=x, spec=spec, gpu=gpu, weights=(qkv[0].data,), outputs=(x,), prologue=norm)
    gemm.launch_matmul(problem, dtype if gpu.has_tensor_cores else torch.float32)
    if gpu.has_int8_matmul:
        for backend.USE_FUSED_GEMM in (True, False):
            backend.linear(make_input(2048, dtype=dtype), qkv[0], None)
    backend.lookup(torch.arange(3), make_weight(64, 4096, "table6", **EQUALIZED_LAYOUT_FIELDS), dtype)
    apply_prologue(make_input(2, dtype=dtype), norm, make_input(2, dtype=dtype))
    launch_attention(2, dtype)
    launch_recurrences(2, dtype)
    launch_router(dtype)


def launch_variants(dtype):
    """Launch the larger tiles, the other prologues, and the encodings that need the most registers."""
    experts = make_weight(768, 4096, "gptq4", experts=8, permutation=4096)
    int8_experts = make_weight(768, 4096, experts=8, **EQUALIZED_LAYOUT_FIELDS)
    for weight, token_count in ((experts, 2), (experts, 32), (int8_experts, 32), (int8_experts, 2048)):
        backend.expert_linear(make_input(token_count, dtype=dtype), weight, torch.arange(token_count) % 8)
    for token_count, name in ((1, "silu"), (1, "gelu_tanh"), (32, "silu"), (64, "silu"), (128, "silu"), (256, "silu")):
        x = make_input(token_count, 14336, dtype)
        residual = make_input(token_count, dtype=dtype)
        backend.linear_many(
            x, [make_weight(4096, 14336, **EQUALIZED_LAYOUT_FIELDS)], [None], Prologue(name=name, operand=x), residual
        )
    launch_attention(1, dtype)
    launch_attention(1, torch.float32)
    launch_attention(2048, dtype)
    for token_count in (1, 2048):
        launch_attention(token_count, dtype, 256, softcap=50.0)
        launch_attention(token_count, dtype, 64, has_all_options=True)
        launch_recurrences(token_count, dtype)
    launch_attention(1, dtype, 512)
    for encoding in ("uniform4", "uniform7", "uniform8", "table4", "table6", "blocks-of-16", "e4m3", "bf16"):
        for token_count in (1, 16, 32, 64, 256, 512):
            backend.linear(
                make_input(token_count, dtype=dtype), make_weight(4096, 4096, encoding, **EQUALIZED_LAYOUT_FIELDS), None
            )
        backend.dequantize(make_weight(64, 4096, encoding, **EQUALIZED_LAYOUT_FIELDS), dtype)


def print_kernel_report(target, kernel):
    name = re.sub(r"_[0-9a-f]{16}$", "", kernel.name)  # a generated kernel is named by its hash
    report = {"target": target, "kernel": name, "shared_bytes": kernel.metadata.shared}
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        ptx = kernel.asm["ptx"]
        report["spilled_bytes"] = int(re.search(r"STACK:(\d+)", usage)[1])
        report["registers"] = int(re.search(r"REG:(\d+)", usage)[1])
        report["uses_tensor_cores"] = "mma." in ptx or "wgmma" in ptx
        report["has_vector_loads"] = bool(re.search(r"cp\.async\.cg\.shared\.global.*0x10|ld\.global.*v4", ptx))
        report["layouts"] = re.findall(r"= #ttg\.(?:blocked|linear)<{(.*?), threadsPerWarp", kernel.asm["ttgir"])
    else:
        report["uses_tensor_cores"] = "v_mfma" in kernel.asm["amdgcn"]
    print(json.dumps(report), flush=True)


if __name__ == "__main__":
    suite, *targets = sys.argv[1:]
    for target in targets:
        set_target(target, partial(print_kernel_report, target))
        dtype = torch.bfloat16 if TARGETS[target][1].has_tensor_cores else torch.float16
        if suite == "kernels":
            launch_kernels(dtype)
        else:
            for backend.USE_FUSED_GEMM in (False, True):
                launch_variants(dtype)
