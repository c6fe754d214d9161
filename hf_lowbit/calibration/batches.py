"""Calibration sets, and synthetic ones built from a model's config and weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.model_introspection import get_config_value, get_forward_parameters

from .synthetic_media import generate_images, generate_spectrograms, generate_waveforms
from .synthetic_text import sample_continuation, sample_frequent_tokens, sample_random_tokens

Batch = tuple[tuple[Any, ...], dict[str, Any]]  # the args and kwargs of one forward pass
SAMPLING_BATCH_SIZE = 32  # sequences sampled together, which bounds the KV cache


@dataclass(frozen=True)
class CalibrationSet:
    model: nn.Module
    batches: list[Batch]
    label: str  # names the data in the report
    dry_run_batch: Batch | None = None  # a small batch that takes the same code path as `batches`

    def run_batch(self, batch: Batch) -> Any:
        args, kwargs = batch
        return self.model(*args, **kwargs)

    def split_batches(self, token_count: int, tokens_per_batch: int) -> list[Batch]:
        """Split about the first `token_count` tokens into batches. User-supplied model inputs are not split."""
        if self.dry_run_batch is None:
            return self.batches
        inputs = self.batches[0][1]
        tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
        length = max(value.shape[1] if key.endswith("input_ids") else 256 for key, value in tensors.items())
        sequence_count = min(map(len, tensors.values()))
        batch_size = max(tokens_per_batch // length, 1)
        return [
            ((), inputs | {key: value[start : start + batch_size] for key, value in tensors.items()})
            for start in range(0, min(sequence_count, -(-token_count // length)), batch_size)
        ]


def _get_device_and_dtype(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    tensors = [*model.parameters(), *model.buffers()]
    device = next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))
    return device, next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


def move_to_model(model: nn.Module, value: Any) -> Any:
    """Move the tensors in `value` to the device of `model`, and cast floating-point ones to its dtype."""
    if isinstance(value, Tensor):
        device, dtype = _get_device_and_dtype(model)
        return value.to(device, dtype if value.is_floating_point() else None)
    if isinstance(value, Mapping):
        return {key: move_to_model(model, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(move_to_model(model, item) for item in value)
    return value


def build_single_batch_set(model: nn.Module, inputs: dict[str, Tensor], label: str) -> CalibrationSet:
    """Build a set from `inputs`, whose first axis is the batch axis."""
    inputs = move_to_model(model, inputs)
    options = {"use_cache": False} if "use_cache" in get_forward_parameters(model) else {}
    dry_run_inputs = {key: value[:1, :4] if key.endswith("input_ids") else value[:1] for key, value in inputs.items()}
    return CalibrationSet(
        model=model, batches=[((), inputs | options)], label=label, dry_run_batch=((), dry_run_inputs | options)
    )


def _select_text_shape(model: nn.Module, token_count: int) -> tuple[int, int]:
    """Return `(sequence_count, length)`. Sequences are short because each position costs one forward pass."""
    max_length = max(get_config_value(model, "max_position_embeddings", 256) - 2, 4)
    length = min(max(round((2 * token_count) ** 0.5), 16), 256, max_length)
    return max(token_count // length, 2), length


def _get_first_attribute(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _generate_pixel_values(config: Any, token_count: int, generator: torch.Generator) -> Tensor:
    """Return synthetic images or, for a video model, clips that pan across them."""
    image_size = _get_first_attribute(config, "image_size", "crop_size") or 224
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    patch_size = getattr(config, "patch_size", None)
    patch_area = (patch_size if isinstance(patch_size, int) else 16) ** 2
    frame_count = getattr(config, "num_frames", 4 if hasattr(config, "frames_per_clip") else None)
    image_count = token_count * patch_area // (height * width * (frame_count or 1))
    image_count = min(max(image_count, 1 if frame_count else 2), 16)
    images = generate_images(image_count, getattr(config, "num_channels", 3), (height, width), generator)
    return torch.stack([images.roll(2 * frame, -1) for frame in range(frame_count)], 1) if frame_count else images


def _generate_audio(config: Any, input_name: str, token_count: int, generator: torch.Generator) -> Tensor:
    clip_count = min(max(token_count // 200, 2), 8)
    bin_count = _get_first_attribute(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    if input_name == "input_values" and bin_count is None:
        waveforms = generate_waveforms(clip_count, 64000, generator)
        channel_count = getattr(config, "audio_channels", None)
        return waveforms if channel_count is None else waveforms[:, None].expand(-1, channel_count, -1)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # Whisper requires 30 s clips
        return generate_spectrograms(2, bin_count, 2 * config.max_source_positions, generator)
    frame_count = _get_first_attribute(config, "max_length") or 400
    return generate_spectrograms(clip_count, bin_count or 80, frame_count, generator).mT.contiguous()


def _generate_media(model: Any, token_count: int, generator: torch.Generator) -> tuple[dict[str, Tensor], list[str]]:
    """Return image or audio inputs and their report labels. Both are empty for a text model."""
    input_name = "pixel_values" if hasattr(model, "get_text_features") else model.main_input_name
    if not isinstance(input_name, str) or input_name not in get_forward_parameters(model):
        return {}, []
    config = _get_first_attribute(model.config, "vision_config", "encoder", "encoder_config") or model.config
    if input_name in ("pixel_values", "pixel_values_videos"):
        return {input_name: _generate_pixel_values(config, token_count, generator)}, ["made-up images"]
    if input_name in ("input_values", "input_features"):
        return {input_name: _generate_audio(config, input_name, token_count, generator)}, ["made-up sound"]
    return {}, []


def build_synthetic_set(
    model: nn.Module, token_count: int, generator: torch.Generator, report_progress: Callable[[float], object]
) -> CalibrationSet:
    """Build about `token_count` tokens of input for a Transformers model. Raises if its inputs cannot be inferred."""
    device = _get_device_and_dtype(model)[0]
    parameter_names = get_forward_parameters(model)
    sequence_count, length = _select_text_shape(model, token_count)
    inputs, labels = _generate_media(model, token_count, generator)
    can_generate = model.can_generate() and model.get_output_embeddings() is not None  # type: ignore[operator]
    has_text_input = "input_ids" in parameter_names
    is_encoder_decoder = "decoder_input_ids" in parameter_names
    if (
        has_text_input
        and can_generate
        and not is_encoder_decoder
        and not inputs
        and get_config_value(model, "is_decoder", True)
    ):
        prompts = sample_random_tokens(model, (sequence_count, 1), generator).split(SAMPLING_BATCH_SIZE)
        sequences = [
            sample_continuation(
                model, prompt, length, device, generator, lambda fraction: report_progress(fraction / len(prompts))
            )
            for prompt in prompts
        ]
        return build_single_batch_set(model, {"input_ids": torch.cat(sequences)}, "its own text")
    if has_text_input:
        inputs["input_ids"] = sample_frequent_tokens(model, (sequence_count, length), device, generator)
        labels.append("random tokens")
    if is_encoder_decoder:
        sequence_count = len(next(iter(inputs.values())))
        decoder_ids = sample_random_tokens(model, (sequence_count, length), generator)
        decoder_ids[:, 0] = get_config_value(model, "decoder_start_token_id", 0)
        if can_generate:
            decoder_ids = sample_continuation(
                model, decoder_ids[:, :1], length, device, generator, report_progress, **move_to_model(model, inputs)
            )
            labels.append("its own text")
        inputs["decoder_input_ids"] = decoder_ids
    return build_single_batch_set(model, inputs, " and ".join(labels))
