"""Synthetic images and audio that approximate the low-order statistics of real data."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate


def _sample_gaussian(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _generate_fractal_noise(
    image_count: int, channel_count: int, size: tuple[int, int], generator: torch.Generator
) -> Tensor:
    """Return a sum of noise octaves, normalized to unit variance."""
    noise = torch.zeros(image_count, channel_count, *size, dtype=torch.float32, device="cpu")
    for octave in range(1, max(size).bit_length() + 1):
        grid = _sample_gaussian(generator, image_count, channel_count, *(min(side, 1 << octave) for side in size))
        noise += interpolate(grid, size, mode="bilinear") * 0.7**octave
    return noise / noise.std()


def generate_images(image_count: int, channel_count: int, size: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Return images of textured, uniformly coloured regions with sharp edges."""
    region_ids = _generate_fractal_noise(image_count, 8, size, generator).argmax(1, keepdim=True)
    luminance = 0.5 * _sample_gaussian(generator, image_count, 1, 8)
    palette = luminance + 0.3 * _sample_gaussian(generator, image_count, channel_count, 8)
    images = palette.gather(2, region_ids.flatten(2).expand(-1, channel_count, -1)).unflatten(2, size)
    return (images + 0.3 * _generate_fractal_noise(image_count, 1, size, generator)).clamp(-2, 2)


def generate_spectrograms(clip_count: int, bin_count: int, frame_count: int, generator: torch.Generator) -> Tensor:
    """Return log-mel features [clips, bins, frames]: modulated noise with a spectral tilt, followed by silence."""
    formant_grid = _sample_gaussian(generator, clip_count, 1, 12, frame_count // 8 + 1)
    formants = interpolate(formant_grid, (bin_count, frame_count), mode="bicubic")[:, 0]
    envelope_grid = _sample_gaussian(generator, clip_count, 1, frame_count // 16 + 1)
    envelope = interpolate(envelope_grid, frame_count, mode="linear")
    tilt = torch.linspace(0.3, -0.3, bin_count, dtype=torch.float32, device="cpu")[:, None]
    noise = _sample_gaussian(generator, clip_count, bin_count, frame_count)
    features = 0.25 * formants + 0.35 * envelope + tilt + 0.1 * noise
    # With equal durations, cross-attention has the same mean for every clip, and error compensation overfits to it.
    for clip, fraction in zip(features, torch.linspace(0.15, 1, clip_count, device="cpu").tolist(), strict=True):
        clip[:, int(fraction * frame_count) :] = -1
    return features.clamp(-0.7, 1.3)


def generate_waveforms(clip_count: int, sample_count: int, generator: torch.Generator) -> Tensor:
    """Return 16 kHz sawtooth waves with random pitch and amplitude modulation."""
    modulation_grid = _sample_gaussian(generator, clip_count, 2, sample_count // 1600 + 2)
    pitch, envelope = interpolate(modulation_grid, sample_count, mode="linear").unbind(1)
    sawtooth = (150 / 16000 * (0.3 * pitch).exp()).cumsum(1).frac() - 0.5
    return 4 * envelope.relu() * sawtooth + 0.1 * _sample_gaussian(generator, clip_count, sample_count)
