"""The recurrent kernels, against PyTorch in float64 and Transformers' own functions, which compute in fp32."""

import inspect

import pytest
import torch
from torch.nn import functional
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_selective_state_update
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from hf_lowbit.kernels.cpu import isa
from hf_lowbit.kernels.cpu.native import load_kernel
from hf_lowbit.kernels.cpu.recurrent.arguments import (
    ConvolutionArguments,
    DeltaRuleArguments,
    SelectiveScanArguments,
    get_delta_rule_thread_bytes,
    get_selective_scan_thread_bytes,
)
from hf_lowbit.kernels.cpu.structs import DTYPES, FP32
from tests.support.instructions import InstructionRunner, copy_before_guard_page
from tests.support.isa import use_isa

# (sequence_count, token_count, first_sequence, has_state, thread_count, is_private)
CALLS = [
    (1, 1, 0, True, 1, False),
    (2, 1, 1, True, 16, True),
    (2, 2, 0, True, 3, False),
    (1, 16, 2, True, 1, False),
    (2, 17, 1, True, 5, True),
    (2, 50, 1, True, 3, False),
    (2, 1, 0, False, 3, False),
    (2, 35, 1, False, 3, True),
]


@pytest.fixture(autouse=True, params=isa.list_supported_isas())
def select_isa(request):
    torch.manual_seed(0)
    with use_isa(request.param):
        yield


def make_states(shape, has_state, dtype=torch.float32):
    """Return the kernel's state and the reference's copy."""
    state = (torch.randn(shape) * has_state).to(dtype)
    return copy_before_guard_page(state), state


@pytest.mark.parametrize("kernel_size", [1, 3, 4])
def test_convolution_matches_conv1d(kernel_size):
    kernel = load_kernel("recurrent.kernel:make_convolution_kernel", kernel_size)
    cases = [(5, torch.float32, True, False), (608, torch.bfloat16, False, True), (347, torch.float16, True, True)]
    for channel_count, dtype, has_bias, applies_silu in cases:
        weight = copy_before_guard_page(torch.randn(channel_count, 1, kernel_size).to(dtype))
        bias = copy_before_guard_page(torch.randn(channel_count) * has_bias)
        for sequence_count, token_count, first_sequence, has_state, thread_count, is_private in CALLS:
            x = torch.randn(sequence_count, token_count, channel_count)
            state_shape = (first_sequence + sequence_count, channel_count, kernel_size)
            state, expected_state = make_states(state_shape, has_state, dtype)
            runner = InstructionRunner(thread_count, is_private)
            arguments = ConvolutionArguments(
                **runner.add_inputs(x=x),
                **runner.add_output(sequence_count * token_count, channel_count),
                channel_count=channel_count,
                weight=weight.data_ptr(),
                weight_dtype=DTYPES[dtype],
                bias=bias.data_ptr() * has_bias,
                bias_dtype=FP32,
                applies_silu=applies_silu,
                state=state.data_ptr() * has_state,
                state_dtype=DTYPES[dtype],
            )
            actual = runner.run_kernel(kernel, arguments, sequence_count, token_count, first_sequence)
            history = torch.cat([expected_state[first_sequence:].double(), x.mT.double()], dim=-1)
            expected = functional.conv1d(history[..., 1:], weight.double(), bias.double(), groups=channel_count)
            expected = functional.silu(expected) if applies_silu else expected
            expected_state[first_sequence:] = history[..., -kernel_size:] * has_state
            torch.testing.assert_close(actual, expected.mT.flatten(0, 1).float())
            assert torch.equal(state, expected_state)


@pytest.mark.parametrize(("key_size", "value_size"), [(128, 64), (8, 12), (19, 37)])
def test_delta_rule_matches_transformers(key_size, value_size):
    kernel = load_kernel("recurrent.kernel:make_delta_rule_kernel", key_size, value_size)
    for key_head_count, head_count, normalizes_keys in [(2, 4, True), (3, 3, False)]:
        for sequence_count, token_count, first_sequence, has_state, thread_count, is_private in CALLS:
            queries, keys = torch.randn(2, sequence_count, token_count, key_head_count, key_size) / key_size**0.5
            values = torch.randn(sequence_count, token_count, head_count, value_size)
            log_decay = -(torch.rand(sequence_count, token_count, head_count) ** 4)
            beta = torch.rand_like(log_decay)
            state_shape = (first_sequence + sequence_count, head_count, key_size, value_size)
            state, expected_state = make_states(state_shape, has_state)
            runner = InstructionRunner(thread_count, is_private)
            arguments = DeltaRuleArguments(
                **runner.add_inputs(queries=queries, keys=keys, values=values, log_decay=log_decay, beta=beta),
                **runner.add_output(sequence_count * token_count, head_count * value_size),
                **runner.add_scratch(get_delta_rule_thread_bytes(key_size, value_size)),
                key_head_count=key_head_count,
                value_head_count=head_count,
                normalizes_keys=normalizes_keys,
                state=state.data_ptr() * has_state,
            )
            actual = runner.run_kernel(kernel, arguments, sequence_count, token_count, first_sequence)
            expected, final_state = inspect.unwrap(torch_recurrent_gated_delta_rule)(
                *(queries, keys, values, log_decay, beta),
                initial_state=expected_state[first_sequence:],
                output_final_state=True,
                use_qk_l2norm_in_kernel=normalizes_keys,
            )
            expected_state[first_sequence:] = final_state * has_state
            torch.testing.assert_close(actual, expected.reshape(actual.shape))
            torch.testing.assert_close(state, expected_state)


@pytest.mark.parametrize(("head_size", "state_size"), [(64, 128), (12, 8), (37, 19)])
def test_selective_scan_matches_transformers(head_size, state_size):
    kernel = load_kernel("recurrent.kernel:make_selective_scan_kernel", head_size, state_size)
    head_count = 6
    group_count = 2
    for sequence_count, token_count, first_sequence, has_state, thread_count, is_private in CALLS:
        queries, keys = torch.randn(2, sequence_count, token_count, group_count, state_size) / state_size**0.5
        x = torch.randn(sequence_count, token_count, head_count, head_size)
        time_steps = torch.rand(sequence_count, token_count, head_count, 1)
        rates = -torch.rand(head_count, 1, 1)
        state_shape = (first_sequence + sequence_count, head_count, head_size, state_size)
        state, expected_state = make_states(state_shape, has_state)
        runner = InstructionRunner(thread_count, is_private)
        arguments = SelectiveScanArguments(
            **runner.add_inputs(x=x * time_steps, log_decay=time_steps * rates[..., 0], keys=keys, queries=queries),
            **runner.add_output(sequence_count * token_count, head_count * head_size),
            **runner.add_scratch(get_selective_scan_thread_bytes(head_size, state_size)),
            head_count=head_count,
            group_count=group_count,
            state=state.data_ptr() * has_state,
        )
        actual = runner.run_kernel(kernel, arguments, sequence_count, token_count, first_sequence)
        expected_state = expected_state.double()
        steps = zip(*(tensor.double().unbind(1) for tensor in (x, time_steps, keys, queries)), strict=True)
        expected = [
            inspect.unwrap(mamba2_selective_state_update)(
                expected_state[first_sequence:], inputs, step, rates, *vectors
            )
            for inputs, step, *vectors in steps
        ]
        torch.testing.assert_close(actual, torch.stack(expected, dim=1).reshape(actual.shape).float())
        torch.testing.assert_close(state, expected_state.float() * has_state)
