"""Traces a module for one call signature, and verifies the compiled graph against the module."""

import inspect
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_lowbit.kernels import ir
from hf_lowbit.kernels.ir import UnsupportedGraphError
from hf_lowbit.kernels.upcast import upcast_if_slow

from . import call_signature as signature
from .cache_binding import create_empty_cache, get_self_cache
from .compiled_call import ArgumentOutput, CacheOutput, CompiledCall, ConstantOutput, ContainerOutput, TokenOutput
from .derived_inputs import CallContext
from .fusion import optimize_graph
from .graph_builder import PROBE_ROWS, PROBE_SEQUENCES, PROBE_TOKENS
from .host_values import HostReadDetector
from .leaves.observer import observe_leaves
from .leaves.recorder import LeafRecorder
from .leaves.rope import has_dynamic_frequencies
from .probe import create_argument, register_arguments
from .tracer import Tracer
from .verification import Forward, check_default_arguments, reads_logits_to_keep, verify_outputs

is_probing = ContextVar("is_probing", default=False)
for _name in ("integrations.hub_kernels", "modeling_utils", "models.big_bird.modeling_big_bird"):
    logging.getLogger(f"transformers.{_name}").addFilter(lambda _: not is_probing.get())  # warnings about the probe
_lock = threading.RLock()


@contextmanager
def _isolate_probe(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Run the block eagerly, and restore the random state and the modules' attributes afterwards."""
    saved: list[Any] = [(each, dict(vars(each)), dict(each._buffers), dict(each._modules)) for each in module.modules()]
    frequencies = [
        (buffer, buffer.clone()) for each, *_ in saved if has_dynamic_frequencies(each) for buffer in each.buffers()
    ]
    dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
    token = is_probing.set(True)
    changed_names = []
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(devices=[device] * (device.type != "cpu"), device_type=device.type),
            upcast_if_slow(torch.empty(0, dtype=dtype, device=device)),
        ):
            yield
    finally:
        is_probing.reset(token)
        for each, attributes, buffers, children in saved:
            for current, previous in ((vars(each), attributes), (each._buffers, buffers), (each._modules, children)):
                for name in [name for name in current if current[name] is not previous.get(name, current)]:
                    if name != "_output_capturing_hooks_installed":
                        changed_names += [f"{type(each).__name__}.{name}"] * (not has_dynamic_frequencies(each))
                        current.update({name: previous[name]}) if name in previous else current.pop(name)
        with torch.inference_mode():
            for buffer, values in frequencies:
                buffer.copy_(values)
    if changed_names:
        raise UnsupportedGraphError(f"its forward pass sets {changed_names[0]}")


def _describe_output(recorder: LeafRecorder, value: Any, arguments: dict[str, Any]) -> Any:
    tracer = recorder.tracer
    builder = tracer.builder
    if type(value) in (type(None), bool, str):  # a number may have been computed from the probe's shape
        return ConstantOutput(value)
    for name, argument in arguments.items():
        if value is argument:
            return ArgumentOutput(name)
    if value is recorder.caches.probe_cache:
        return CacheOutput()
    if isinstance(value, Tensor):
        codes = tracer.get_codes(value)
        is_flat = value.shape[:2] != (PROBE_SEQUENCES, PROBE_TOKENS) and value.shape[:1] == (PROBE_ROWS,)
        if value.dtype not in ir.FLOAT_DTYPES:
            raise UnsupportedGraphError(f"it returns a {value.dtype} tensor")
        builder.dtype = value.dtype
        operand = builder.select_token_rows(codes.reshape(PROBE_SEQUENCES, PROBE_TOKENS, -1) if is_flat else codes)
        if not operand.is_whole or operand.value in builder.graph.outputs:
            node = builder.add_node(ir.Elementwise, operand.width, function="copy", operands=(operand,))
            operand = node.outputs[0].select_all()
        operand.value.dtype = value.dtype
        builder.graph.outputs.append(operand.value)
        return TokenOutput(len(builder.graph.outputs) - 1, tuple(value.shape[1 if is_flat else 2 :]), is_flat)
    if type(value) in (tuple, list) or isinstance(value, dict):
        keys = tuple(value) if isinstance(value, dict) else tuple(range(len(value)))
        return ContainerOutput(
            type(value), keys, tuple(_describe_output(recorder, value[key], arguments) for key in keys)
        )
    raise UnsupportedGraphError(f"it returns a {type(value).__name__}")


def _find_default_arguments(module: nn.Module, arguments: dict[str, Any], primary: Tensor) -> dict[str, Tensor]:
    """A model that is given no mask or no positions is traced with them, so that its graph suits any length."""
    if not isinstance(module, PreTrainedModel):
        return {}
    names = inspect.signature(type(module).forward).parameters
    template = torch.empty(primary.shape[:2], dtype=torch.int64, device=primary.device)
    return {
        name: template for name in ("attention_mask", "position_ids") if name in names and arguments.get(name) is None
    }


def _list_item_ids(dictionary: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in dictionary.items()]


def compile_call(
    module: nn.Module, forward: Forward, arguments: dict[str, Any], descriptions: dict[str, Any], primary: Tensor
) -> CompiledCall:
    """Trace `forward`, which calls `module`, for calls like `arguments`, or raise UnsupportedGraphError."""
    device = primary.device
    defaults = _find_default_arguments(module, arguments, primary)
    arguments = arguments | defaults
    descriptions = descriptions | {
        name: signature.describe_argument(name, value, primary) for name, value in defaults.items()
    }
    if not isinstance(module, PreTrainedModel):  # inside a model, a 2-D mask covers only the new tokens
        for name, description in descriptions.items():
            if type(description) is signature.PaddingMask and description.ndim == 2:
                descriptions[name] = signature.TokenInput(leading=(), trailing=(), dtype=description.dtype)

    def create_probe() -> dict[str, Any]:
        return {name: create_argument(name, descriptions[name], value, device) for name, value in arguments.items()}

    tracer = Tracer(device)
    try:
        with _lock, _isolate_probe(module, device):
            probe = create_probe()
            leaves = [
                (name, *leaf)
                for name, value in probe.items()
                for leaf in signature.list_leaves(descriptions[name], value)
            ]
            dictionaries = {name: _list_item_ids(value) for name, value in probe.items() if type(value) is dict}
            recorder = register_arguments(tracer, leaves)
            recorder.caches.is_whole_model = isinstance(module, PreTrainedModel)
            with observe_leaves(recorder, list(module.modules())), HostReadDetector(tracer), tracer:
                expected = forward(dict(probe))
            if tracer.failure is not None:
                raise tracer.failure
            if changed := [name for name, items in dictionaries.items() if _list_item_ids(probe[name]) != items]:
                raise UnsupportedGraphError(f"it changes its argument {changed[0]}")
            with tracer.suspend():
                passed = {name: value for name, value in probe.items() if name not in defaults}
                output = _describe_output(recorder, expected, passed)
                compiled = _build_compiled_call(recorder, descriptions, list(defaults), probe, output)
            if defaults:
                check_default_arguments(module, forward, create_probe, list(defaults))
            if "logits_to_keep" in arguments:
                compiled.reads_logits_to_keep = reads_logits_to_keep(module, forward, create_probe, expected)
            actual = compiled.run(create_probe(), PROBE_SEQUENCES, PROBE_TOKENS, last_only=False)
            verify_outputs(actual, expected, lambda: forward(create_probe()))
    except (UnsupportedGraphError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the module's own code may raise anything for the probe
        raise tracer.failure or UnsupportedGraphError(f"its trace raised {type(error).__name__}: {error}") from error
    finally:
        tracer.failure = None  # its traceback refers to the tracer, and that cycle would keep the module alive
    return compiled


def _build_compiled_call(
    recorder: LeafRecorder, descriptions: dict[str, Any], default_names: list[str], probe: dict[str, Any], output: Any
) -> CompiledCall:
    tracer = recorder.tracer
    graph = tracer.builder.graph
    optimize_graph(graph)
    context = CallContext(
        input_ids=probe.get("input_ids"),
        position_ids=probe.get("position_ids"),
        key_masks=[probe[name] for name, each in descriptions.items() if type(each) is signature.PaddingMask],
        cache=None,
        token_count=PROBE_TOKENS,
        past_length=0,
        device=graph.device,
    )
    if not all(derived.check_probe(context) for derived in recorder.tracer.derived_inputs):
        raise UnsupportedGraphError("it computes the positions of its dynamic RoPE, or the tokens of its n-grams")
    caches = recorder.caches
    has_cache_argument = any(type(description) is signature.CacheInput for description in descriptions.values())
    created_cache = None if has_cache_argument else caches.probe_cache
    caches.probe_cache = None
    return CompiledCall(
        graph=graph,
        descriptions=descriptions,
        default_names=default_names,
        derived_inputs=recorder.tracer.derived_inputs,
        caches=caches,
        cache_template=None if created_cache is None else create_empty_cache(get_self_cache(created_cache)),
        output=output,
        may_pack_sequences=recorder.builds_mask,
        external_storages=frozenset(tracer.external_tensors),
    )
