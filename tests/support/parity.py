"""Architecture-independent checks of a quantized model against its dequantized float model."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import GenerationMixin
from transformers.pytorch_utils import Conv1D

from hf_lowbit import LowBitConfig
from hf_lowbit.kernels import dispatch, reference
from hf_lowbit.layers import QuantizedLayer

from .weights import compute_relative_error

REFERENCE_TOLERANCE = 2e-4  # float rounding
KERNEL_TOLERANCE = 0.05  # the optimized kernels quantize activations to 8 bits
NEW_TOKEN_COUNT = 4
# Activation quantization can reorder two router scores that differ by less than this fraction of the scores' range.
NEAR_TIE_MARGIN = 0.08
MAX_SWAP_COUNT = 3


def force_eager():
    """Return a context that forces eager execution by registering a global forward hook."""
    return nn.modules.module.register_module_forward_hook(lambda *_: None)


@contextmanager
def use_reference_backend():
    """Run matmuls on the reference backend, whose only error is float rounding."""
    with mock.patch.object(dispatch, "get_backend", lambda device: reference), force_eager():
        yield


def build_reference_model(quantized, original):
    """Return an unpatched copy of `original` with the dequantized weights of `quantized`."""
    model = copy.deepcopy(original)
    for name, layer in quantized.named_modules():
        if isinstance(layer, QuantizedLayer):
            target = model.get_submodule(name)
            values = {key: _dequantize_weight(layer.get_packed_weight(key)) for key in layer.layouts}
            if isinstance(target, nn.Linear) and "up_proj" in values:
                values = {"weight": torch.cat([values["gate_proj"], values["up_proj"]])}
            for key, weight in values.items():
                is_transposed = isinstance(target, Conv1D) or getattr(
                    target, "is_transposed", "Llama4" in str(type(target))
                )
                weight = weight.mT.contiguous() if is_transposed else weight
                assert weight.shape == getattr(target, key).shape, f"{name}.{key}"
                setattr(target, key, nn.Parameter(weight.to(getattr(target, key).dtype)))
    return model


def _dequantize_weight(weight):
    matrices = [reference.dequantize(matrix, torch.float32) for matrix in weight.get_matrices()]
    return torch.stack(matrices) if weight.layout.experts else matrices[0]


def compute_quantized_fraction(quantized, original):
    """Return the fraction of the matrix and expert weight bytes of `original` that is quantized, without embeddings."""
    packed_bytes = 0
    total_bytes = 0
    layers = dict(quantized.named_modules())
    for name, module in original.named_modules():
        if not isinstance(module, (nn.Embedding, nn.modules.conv._ConvNd)):
            for key, weight in module.named_parameters(recurse=False):
                if weight.ndim > 1 and min(weight.shape) > 1 and not any(w in key for w in ("bias", "embed", "A_log")):
                    total_bytes += weight.nbytes
                    packed_bytes += weight.nbytes * (key in getattr(layers.get(name), "layouts", ()))
    return packed_bytes / total_bytes if total_bytes else 1.0


@torch.no_grad()
def run_forward(model, inputs, **options):
    """Return the logits, or the first float output of a model that has none."""
    torch.manual_seed(0)  # some models draw masks even in evaluation
    output = model(**copy.deepcopy(inputs), **options)
    if "logits_per_image" in getattr(output, "keys", tuple)() and "text_embeds" in output:
        return torch.cat([output.text_embeds, output.image_embeds])
    logits = getattr(output, "logits", None)
    return logits if torch.is_tensor(logits) else next(_iterate_float_tensors(output))


def _iterate_float_tensors(value):
    if torch.is_tensor(value):
        yield from [value] * value.is_floating_point()
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_float_tensors(item)


def compute_unmasked_error(actual, expected):
    assert actual.shape == expected.shape
    finite = expected.isfinite() & (expected > -1e30)  # some heads mask out tokens
    return compute_relative_error(actual[finite], expected[finite])


def compute_token_errors(actual, expected):
    """Return the relative error of each vector along the last dimension."""
    assert actual.shape == expected.shape
    pairs = zip(actual.flatten(0, -2), expected.flatten(0, -2), strict=True)
    return torch.tensor([compute_unmasked_error(*pair) for pair in pairs]).view(expected.shape[:-1])


class SwapNearTies(TorchFunctionMode):
    """Records the near ties of `topk` and `argmax`, and selects the runner-up for those in `swaps`.

    A tie is identified by `(call_index, row_index)`.
    """

    def __init__(self, swaps):
        super().__init__()
        self.swaps = swaps
        self.near_ties = set()
        self.call_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_argmax = function in (torch.argmax, torch.Tensor.argmax)
        if not (is_argmax or function in (torch.topk, torch.Tensor.topk)):
            return result
        scores = args[0]
        top_k = 1 if is_argmax else result.indices.shape[-1]
        if top_k == scores.shape[-1]:
            return result
        values, indices = scores.sort(descending=True)
        is_tie = values[..., top_k - 1] - values[..., top_k] < NEAR_TIE_MARGIN * (values[..., 0] - values[..., -1])
        rows = indices.view(-1, indices.shape[-1])
        for row_index in is_tie.flatten().nonzero()[:, 0].tolist():
            self.near_ties.add((self.call_count, row_index))
            if (self.call_count, row_index) in self.swaps:
                rows[row_index, top_k - 1] = rows[row_index, top_k]
        self.call_count += 1
        indices = indices[..., :top_k].contiguous()
        return indices[..., 0] if is_argmax else type(result)((scores.gather(-1, indices), indices))


class ParityChecker:
    """Loads the saved `original` quantized, and checks it. Each failure message names its check."""

    def __init__(self, original, inputs, directory, config=None):
        self.inputs = inputs
        self.directory = directory
        self.original = original
        if not (directory / "float").exists():
            original.save_pretrained(directory / "float")
        self.model = type(original).from_pretrained(directory / "float", quantization_config=config or LowBitConfig())
        self.reference = build_reference_model(self.model, original)
        self.has_experts = any("expert" in name or "moe" in name for name, _ in original.named_parameters())

    def assert_close(self, check, actual, expected, tolerance=KERNEL_TOLERANCE, inputs=None):
        """Assert that the relative error is below `tolerance`; for an MoE model at the default, for each token.

        Both outputs are for the last tokens of `inputs`. If `inputs` is given, they may resolve a near tie in a router
        differently. Each must then match the float model with the same routing.
        """
        if not self.has_experts or tolerance != KERNEL_TOLERANCE:
            error = compute_unmasked_error(actual, expected)
            assert error < tolerance, f"{check}: relative error {error:.2g} exceeds {tolerance}"
            return
        errors = compute_token_errors(actual, expected)
        if inputs is not None and errors.max() >= tolerance:
            errors = torch.cat([self.compute_rerouted_errors(output, inputs) for output in (actual, expected)])
        assert errors.max() < tolerance, f"{check}: a token's relative error {errors.max():.2g} exceeds {tolerance}"

    def compute_rerouted_errors(self, output, inputs):
        """Return the token errors against the float model, after the swaps of near ties that most reduce them."""

        def evaluate_swaps(swaps):
            with SwapNearTies(swaps) as mode:
                expected = run_forward(self.reference, inputs)[:, -output.shape[1] :]
            return compute_token_errors(output, expected), swaps, mode.near_ties

        errors, swaps, near_ties = evaluate_swaps(set())
        while errors.max() >= KERNEL_TOLERANCE and len(swaps) < MAX_SWAP_COUNT and near_ties - swaps:
            candidates = (evaluate_swaps(swaps | {tie}) for tie in sorted(near_ties - swaps))
            errors, swaps, near_ties = min(candidates, key=lambda candidate: candidate[0].sum())
        return errors

    def check_all(self):
        self.check_exact()
        self.check_saved()
        for execution_context in (nullcontext, force_eager):
            with execution_context():
                self.check_optimized_kernels()
                self.check_batch_independence()
                if self.model.can_generate():
                    self.check_cache()
                self.check_padding()

    def check_exact(self):
        with use_reference_backend():
            actual = run_forward(self.model, self.inputs)
        self.assert_close(
            "exact kernels against the float model",
            actual,
            run_forward(self.reference, self.inputs),
            REFERENCE_TOLERANCE,
        )

    def check_exact_steps(self):
        """Check cached decoding, where some models access their weights differently than in a full pass."""
        with use_reference_backend():
            _, step_logits = self.generate(self.inputs)
        _, expected = self.generate(self.inputs, self.reference)
        self.assert_close("exact kernels' steps against the float model's", step_logits, expected, REFERENCE_TOLERANCE)

    def check_optimized_kernels(self):
        expected = run_forward(self.reference, self.inputs)
        self.assert_close("against the float model", run_forward(self.model, self.inputs), expected, inputs=self.inputs)

    def check_saved(self):
        """One checkpoint loads with and without the speed patches."""
        load = type(self.original).from_pretrained
        saved_directory = self.directory / "packed"
        expected = run_forward(self.model, self.inputs)
        self.model.save_pretrained(saved_directory)
        reloaded = load(saved_directory)
        state = self.model.state_dict()
        changed = [name for name, tensor in reloaded.state_dict().items() if not torch.equal(tensor, state[name])]
        assert not changed, f"reloaded: {changed[0]} changed"
        # Torch's own convolutions round differently when a mapped file aligns their weights differently.
        self.assert_close("reloaded", run_forward(reloaded, self.inputs), expected, 1e-6)
        unpatched = load(saved_directory, quantization_config=LowBitConfig(optimize_model=False))
        assert list(unpatched.state_dict()) == list(self.model.state_dict())
        self.assert_close(
            "patched against unpatched", expected, run_forward(unpatched, self.inputs), inputs=self.inputs
        )

    def check_batch_independence(self):
        """Check that the first sequence's output is independent of the rest of the batch."""
        modified_inputs = {}
        for name, value in self.inputs.items():
            modified_inputs[name] = value.clone()
            other_rows = modified_inputs[name][len(value) // 2 :]
            if value.is_floating_point():
                other_rows *= 50
            elif name.endswith("input_ids"):
                other_rows[:, -4:] = 5
        actual, original = (run_forward(self.model, inputs)[:1] for inputs in (modified_inputs, self.inputs))
        self.assert_close("a row in another batch", actual, original, REFERENCE_TOLERANCE)

    def generate(self, inputs, model=None, **options):
        options |= {
            "do_sample": False,
            "min_new_tokens": NEW_TOKEN_COUNT,
            "max_new_tokens": NEW_TOKEN_COUNT,
            "pad_token_id": 0,
        }
        # The generic loop: Whisper's own needs the token ids of a real checkpoint.
        result = GenerationMixin.generate(
            model or self.model, **inputs, **options, output_logits=True, return_dict_in_generate=True
        )
        return result.sequences, torch.stack(result.logits, 1)

    def check_cache(self):
        inputs = self.inputs
        if self.model.config.model_type == "rwkv":  # in Transformers its cached step mixes up the rows of a batch
            inputs = {name: value[:1] for name, value in inputs.items()}
        sequences, step_logits = self.generate(inputs)
        name = "decoder_input_ids" if self.model.config.is_encoder_decoder else "input_ids"
        inputs = inputs | {name: sequences[:, :-1]}
        for key, fill in (("attention_mask", 1), ("mm_token_type_ids", 0)):
            if key in inputs and name == "input_ids":
                inputs[key] = nn.functional.pad(inputs[key], (0, NEW_TOKEN_COUNT - 1), value=fill)
        self.assert_close(
            "cached against one pass", step_logits, run_forward(self.model, inputs)[:, -NEW_TOKEN_COUNT:], inputs=inputs
        )

    def check_padding(self):
        if {"attention_mask", "input_ids"} - self.inputs.keys() or self.model.config.model_type in ("rwkv", "clip"):
            return None  # RWKV ignores the mask, and CLIP needs an image beside each text
        ids = self.inputs["input_ids"][:, -10:].clone()
        mask = torch.ones_like(ids)
        is_encoder_decoder = self.model.config.is_encoder_decoder
        padding = slice(6, None) if is_encoder_decoder else slice(4)  # an encoder's input is padded on the right
        if not self.model.can_generate():
            ids[0, 6:] = 0
            mask[0, 6:] = 0
            padded = {"input_ids": ids, "attention_mask": mask}
            single = {"input_ids": ids[:1, :6]}
            return self.assert_close(
                "a padded batch",
                run_forward(self.model, padded)[:1, :6],
                run_forward(self.model, single),
                inputs=single,
            )
        ids[0, padding] = 0
        mask[0, padding] = 0
        prompt = {"decoder_input_ids": self.inputs["decoder_input_ids"]} if is_encoder_decoder else {}
        sequences, step_logits = self.generate({"input_ids": ids, "attention_mask": mask} | prompt)
        for row, token_mask in enumerate(mask.bool()):  # each prompt alone, followed by the tokens that the batch chose
            inputs = {"input_ids": ids[row, token_mask][None]}
            if is_encoder_decoder:
                inputs["decoder_input_ids"] = sequences[row, None, :-1]
            else:
                inputs["input_ids"] = torch.cat([inputs["input_ids"], sequences[row, None, -NEW_TOKEN_COUNT:-1]], 1)
            if hasattr(self.model.base_model, "rope_deltas"):
                self.model.base_model.rope_deltas = None  # Qwen2-VL keeps the last batch's offsets
            expected = run_forward(self.model, inputs)[:, -NEW_TOKEN_COUNT:]
            self.assert_close("a padded batch against single prompts", step_logits[row, None], expected, inputs=inputs)
