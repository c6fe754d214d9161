"""Real Diffusers, with random weights."""

import accelerate
import diffusers
import pytest
import torch

from hf_lowbit import FormatError, LowBitConfig, load, quantize, report, save
from tests.support.models import build_tiny_model
from tests.support.weights import compute_relative_error

pytestmark = pytest.mark.usefixtures("no_grad")


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=64,
    ).eval()


def transformer():
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    return diffusers.SD3Transformer2DModel(
        8, in_channels=4, out_channels=4, num_layers=2, caption_projection_dim=64, **sizes
    ).eval()


@pytest.mark.parametrize("build", [unet, transformer])
def test_a_denoiser(build, tmp_path):
    inputs = {"timestep": torch.tensor([10, 900]), "encoder_hidden_states": torch.randn(2, 7, 64)}
    inputs["sample" if build is unet else "hidden_states"] = torch.randn(2, 4, 8, 8)
    inputs |= {} if build is unet else {"pooled_projections": torch.randn(2, 64)}
    model = build()
    expected = model(**inputs).sample
    quantize(model, example_inputs=inputs)
    assert all(row.qtype for row in report(model) if len(row.shape) == 2) and model.dtype == torch.float32
    assert 0 < compute_relative_error(model(**inputs).sample, expected) < 0.15
    save(model, tmp_path / "denoiser.safetensors")
    with torch.device("meta"):
        empty = build()
    assert torch.equal(load(empty, tmp_path / "denoiser.safetensors")(**inputs).sample, model(**inputs).sample)
    with pytest.raises(ValueError, match=r"hf_lowbit\.save"):
        model.save_pretrained(tmp_path / "folder")


def stable_diffusion():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "a": 3, "cat": 4}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)).eval(),
        text_encoder=build_tiny_model("clip_text_model", AutoModel),
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=8),
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def test_a_whole_pipeline(tmp_path):
    pipeline = stable_diffusion()
    call = {"prompt": "a cat", "num_inference_steps": 2, "latents": torch.randn(1, 4, 8, 8), "output_type": "pt"}
    expected = pipeline(**call).images
    assert quantize(pipeline, example_inputs=call) is pipeline
    assert {row.name.split(".")[0] for row in report(pipeline) if row.qtype} == {"text_encoder", "unet"}
    assert 0 < compute_relative_error(pipeline(**call).images, expected) < 0.1
    save(pipeline, tmp_path / "pipeline.safetensors")
    other = load(stable_diffusion(), tmp_path / "pipeline.safetensors")
    assert torch.equal(other(**call).images, pipeline(**call).images)
    call["latents"] = call["latents"].bfloat16()
    assert compute_relative_error(pipeline.to(torch.bfloat16)(**call).images, expected) < 0.1


def run_denoiser(model):
    generator = torch.Generator().manual_seed(1)
    sample = torch.randn(1, 4, 8, 8, generator=generator)
    return model(sample, 10, torch.randn(1, 7, 64, generator=generator)).sample


def quantize_denoiser(qtype="sym_int8"):
    torch.manual_seed(0)
    return quantize(unet(), LowBitConfig(qtype, balance=False))


def test_the_pipeline_config_quantizes_each_component(tmp_path):
    source = stable_diffusion()
    source.save_pretrained(tmp_path)
    mapping = dict.fromkeys(["unet", "text_encoder"], LowBitConfig("sym_int8", balance=False))
    config = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(tmp_path, quantization_config=config)
    assert {row.name.split(".")[0] for row in report(pipeline) if row.qtype} == mapping.keys()
    assert 0 < compute_relative_error(run_denoiser(pipeline.unet), run_denoiser(source.unet)) < 0.02
    with pytest.raises(ValueError, match="quant_mapping"):
        diffusers.PipelineQuantizationConfig(quant_backend="lowbit", quant_kwargs={"qtype": "nf4"})


@pytest.mark.parametrize("offload_type", ["leaf_level", "block_level"])
@pytest.mark.parametrize("destination", ["memory", "cpu_copies", "disk"])
def test_group_offloading_moves_packed_bytes(tmp_path, offload_type, destination):
    model = quantize_denoiser()
    expected = run_denoiser(model)
    expected_weight = model.time_embedding.linear_1.weight.clone()
    model.enable_group_offload(
        torch.device("cpu"),
        offload_type=offload_type,
        num_blocks_per_group=1,
        low_cpu_mem_usage=destination == "cpu_copies",
        offload_to_disk_path=str(tmp_path) if destination == "disk" else None,
    )
    for _ in range(2):
        assert torch.equal(run_denoiser(model), expected)
    assert torch.equal(model.time_embedding.linear_1.weight, expected_weight)


def test_group_offloading_refuses_the_files_of_another_qtype(tmp_path):
    options = {
        "onload_device": torch.device("cpu"),
        "offload_type": "leaf_level",
        "offload_to_disk_path": str(tmp_path),
    }
    quantize_denoiser("nf4").enable_group_offload(**options)
    with pytest.raises(FormatError, match="offload_to_disk_path"):
        quantize_denoiser("sym_int4").enable_group_offload(**options)


@pytest.mark.parametrize("is_sequential", [False, True])
def test_cpu_offloading_keeps_the_image(is_sequential):
    pipeline = quantize(stable_diffusion(), LowBitConfig(balance=False))
    call = {"prompt": "a cat", "num_inference_steps": 1, "latents": torch.randn(1, 4, 8, 8), "output_type": "pt"}
    expected = pipeline(**call).images
    if is_sequential:  # `enable_sequential_cpu_offload` makes these calls with "cpu:0", on which float models fail too
        for component in (pipeline.text_encoder, pipeline.unet, pipeline.vae):
            accelerate.cpu_offload(component, torch.device("cpu"))
    else:
        pipeline.enable_model_cpu_offload(device="cpu")
    for _ in range(2):
        assert compute_relative_error(pipeline(**call).images, expected) < 0.01


def test_fused_projections_keep_the_output():
    model = quantize_denoiser()
    expected = run_denoiser(model)
    model.fuse_qkv_projections()
    assert compute_relative_error(run_denoiser(model), expected) < 0.01


@pytest.mark.parametrize("has_hooks", [False, True])
def test_a_lora_fuses_and_unfuses(has_hooks):
    peft = pytest.importorskip("peft")
    model = quantize_denoiser("sym_int4")
    if has_hooks:
        model.enable_layerwise_casting(torch.float16, torch.float32)
    base_output = run_denoiser(model)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    expected = run_denoiser(model)
    model.fuse_lora()
    assert compute_relative_error(run_denoiser(model), expected) < 0.1 * compute_relative_error(base_output, expected)
    model.unfuse_lora()
    assert torch.equal(run_denoiser(model), expected)


def test_unfusing_keeps_hooks_that_were_added_after_fusing():
    peft = pytest.importorskip("peft")
    model = quantize_denoiser()
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    expected = run_denoiser(model)
    model.fuse_lora()
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    layer = model.mid_block.attentions[0].transformer_blocks[0].attn1.to_q.base_layer
    registry = layer._diffusers_hook
    model.unfuse_lora()
    assert layer._diffusers_hook is registry
    assert torch.equal(run_denoiser(model), expected)


def test_layerwise_casting_keeps_the_packed_weights():
    model = quantize_denoiser()
    expected = run_denoiser(model)
    layer = model.mid_block.attentions[0].transformer_blocks[0].attn1.to_q
    expected_weight = layer.dequantize()
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert compute_relative_error(run_denoiser(model), expected) < 0.2
    assert torch.equal(layer.dequantize(), expected_weight)
