"""A quantized model behaves like any torch module."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_lowbit import LowBitConfig
from hf_lowbit.layers import QuantizedLayer
from tests.support.checkpoints import get_stored_tensor
from tests.support.parity import compute_unmasked_error, run_forward

HALF_PRECISION_TOLERANCE = 0.15  # a random model amplifies the rounding error of bf16 activations


def copy_with_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def get_packed_bytes(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if tensor.dtype == torch.uint8}


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), copy_with_torch_save]
)
def test_copy_after_forward_is_independent(parity, clone):
    expected = run_forward(parity.model, parity.inputs)
    model_copy = clone(parity.model)
    for parameter in parity.model.parameters():
        parameter.data.zero_()
    assert torch.equal(run_forward(model_copy, parity.inputs), expected)
    assert len(list(model_copy.parameters())) == len(list(parity.model.parameters()))  # tied weights stay tied


def test_load_state_dict_after_forward_restores_logits(parity):
    model = parity.model
    expected = run_forward(parity.model, parity.inputs)
    state = copy.deepcopy(model.state_dict())
    for assign in (False, True):
        for parameter in model.parameters():
            parameter.data.zero_()
        assert not run_forward(model, parity.inputs).any()
        model.load_state_dict(state, assign=assign)
        assert torch.equal(run_forward(model, parity.inputs), expected)


def test_concurrent_threads_match_serial_logits(parity):
    def compute_logits(length):
        inputs = {name: value[:, :length] for name, value in parity.inputs.items()}
        with torch.no_grad():
            return parity.generate(inputs)[1] if parity.model.can_generate() else parity.model(**inputs).logits

    lengths = list(range(1, 13))
    with ThreadPoolExecutor(4) as pool:  # runs first, so the threads also race on lazy initialization
        concurrent_logits = list(pool.map(compute_logits, lengths))
    assert all(map(torch.equal, concurrent_logits, map(compute_logits, lengths)))


def test_thread_count_does_not_change_logits(parity):
    original_thread_count = torch.get_num_threads()
    expected = run_forward(parity.model, parity.inputs)
    try:
        for thread_count in (3, 1, 5):
            torch.set_num_threads(thread_count)
            parity.assert_close(f"{thread_count} threads", run_forward(parity.model, parity.inputs), expected, 0.01)
    finally:
        torch.set_num_threads(original_thread_count)


def test_autocast_matches_float_model(parity):
    with torch.autocast("cpu", torch.bfloat16):
        actual = run_forward(parity.model, parity.inputs)
        expected = run_forward(parity.reference, parity.inputs)
    assert actual.dtype == expected.dtype
    assert compute_unmasked_error(actual, expected) < HALF_PRECISION_TOLERANCE


def test_model_trains_after_inference_mode(parity):
    with torch.inference_mode():
        inference_logits = parity.model(**parity.inputs).logits
    assert torch.equal(inference_logits, run_forward(parity.model, parity.inputs))
    parity.model.train()(**parity.inputs, labels=parity.inputs["input_ids"]).loss.backward()
    gradients = [parameter.grad for parameter in parity.model.parameters() if parameter.requires_grad]
    assert gradients and all(gradient is not None and gradient.isfinite().all() for gradient in gradients)


def test_model_loaded_in_inference_mode_runs_outside_it(parity):
    with torch.inference_mode():
        model = type(parity.original).from_pretrained(parity.directory / "float", quantization_config=LowBitConfig())
    assert torch.equal(run_forward(model, parity.inputs), run_forward(parity.model, parity.inputs))


def test_default_dtype_does_not_change_logits(parity):
    model_copy = copy.deepcopy(parity.model)
    expected = run_forward(parity.model, parity.inputs)
    torch.set_default_dtype(torch.float64)
    try:
        parity.assert_close("float64 by default", run_forward(model_copy, parity.inputs), expected, 0.01)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64), (0, 3, 64)])
def test_layers_accept_empty_batches(build_parity, shape):
    model = build_parity("llama").model
    x = torch.zeros(shape, requires_grad=True)
    model.model.layers[0].mlp(x).sum().backward()
    assert x.grad.shape == shape
    assert model.lm_head(model.model.embed_tokens(torch.zeros(shape[:-1], dtype=torch.long))).shape == (
        *shape[:-1],
        160,
    )


@pytest.mark.parametrize("index", [(slice(0),), (slice(None), slice(0))])
def test_empty_batch_matches_float_model(parity, index):
    def get_shape_or_error(model):
        try:
            return run_forward(model, {name: value[index] for name, value in parity.inputs.items()}).shape
        except (RuntimeError, ValueError, IndexError) as error:
            return type(error)

    assert get_shape_or_error(parity.model) == get_shape_or_error(parity.reference)


def make_strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., 1::2]


@pytest.mark.parametrize("restride", [make_strided, lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1)])
@torch.no_grad()
def test_strided_inputs_match_contiguous(parity, restride):
    model = parity.model
    ids = parity.inputs["input_ids"]
    parity.inputs["attention_mask"][0, :3] = 0
    embedded = parity.inputs | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(ids)}
    for inputs in (parity.inputs, embedded):
        strided = {name: value if value is None else restride(value) for name, value in inputs.items()}
        parity.assert_close("strided", model(**strided).logits, model(**inputs).logits, 0.01)


def test_strided_parameters_match_contiguous(parity):
    expected = run_forward(parity.model, parity.inputs)
    for parameter in parity.model.parameters():
        if parameter.is_floating_point():
            parameter.data = make_strided(parameter.data)
    parity.assert_close("strided parameters", run_forward(parity.model, parity.inputs), expected, 0.01)


@pytest.mark.parametrize("token_id", [160, -1, 1 << 32, -(1 << 63)])
def test_out_of_range_token_id_raises(parity, token_id):
    for length in (1, 12):
        inputs = {name: value[:1, :length].clone() for name, value in parity.inputs.items()}
        inputs["input_ids"][0, -1] = token_id
        with pytest.raises(IndexError, match=f"token id {token_id} is out of range"):
            run_forward(parity.model, inputs)


def test_casts_preserve_packed_bytes(parity):
    model = parity.model
    packed = get_packed_bytes(parity.model)
    expected = run_forward(parity.model, parity.inputs)
    for cast, dtype in (
        (lambda: model.to(torch.float64), torch.float64),
        (lambda: model.half(), torch.float16),
        (lambda: model.to(torch.bfloat16), torch.bfloat16),
        (lambda: model.float(), torch.float32),
    ):
        if dtype == torch.float64 and parity.has_experts:
            continue  # the float model's experts do not support float64 either
        actual = run_forward(cast(), parity.inputs)
        assert actual.dtype == dtype
        if parity.has_experts:  # a rounded router may resolve a near tie differently, so each token is checked
            assert parity.compute_rerouted_errors(actual.float(), parity.inputs).max() < HALF_PRECISION_TOLERANCE
        else:
            assert compute_unmasked_error(actual, expected) < HALF_PRECISION_TOLERANCE
        torch.testing.assert_close(get_packed_bytes(model), packed)


def test_disk_offload_preserves_logits(parity, tmp_path):
    model = parity.model
    expected = run_forward(parity.model, parity.inputs)
    block = [name for name, module in model.named_modules() if type(module).__name__ in model._no_split_modules][-1]
    device_map = {name: "cpu" for name in (*model.state_dict(), *dict(model.named_buffers())) if block not in name}
    model.save_pretrained(tmp_path / "saved")
    for source in (parity.directory / "float", tmp_path / "saved"):
        options = {"device_map": device_map | {block: "disk"}, "offload_folder": tmp_path / "offload"}
        offloaded = type(model).from_pretrained(source, quantization_config=LowBitConfig(), **options)
        assert torch.equal(run_forward(offloaded, parity.inputs), expected)
        assert all(parameter.is_meta for parameter in offloaded.get_submodule(block).parameters())


def test_move_to_meta_frees_all_storage(parity):
    model = parity.model
    run_forward(model, parity.inputs)
    storage_references = [
        weakref.ref(get_stored_tensor(tensor).untyped_storage()) for tensor in (*model.parameters(), *model.buffers())
    ]
    model.to("meta")
    gc.collect()
    assert not any(reference() is not None for reference in storage_references)
    tensor_attributes = [
        value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)
    ]
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers(), *tensor_attributes))
    assert model.get_output_embeddings()(torch.empty(2, 64, device="meta")).shape == (2, 160)


def test_deleted_model_is_freed(parity):
    run_forward(parity.model, parity.inputs)
    layers = [weakref.ref(layer) for layer in parity.model.modules() if isinstance(layer, QuantizedLayer)]
    del parity.model
    gc.collect()
    assert layers and not any(layer() for layer in layers)
