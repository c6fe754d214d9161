"""Patches of other libraries. Each is applied when the program imports the module that it changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from wrapt import register_post_import_hook

from . import accelerate_patches, diffusers_patches
from .transformers import monkeypatches


def install_integrations(quantize: Callable[..., Any]) -> None:
    """`quantize` is `hf_lowbit.quantize`, whose module imports this package."""
    accelerate_patches.patch_accelerate()
    hooks: dict[str, Any] = {
        "transformers.configuration_utils": monkeypatches.patch_model_config,
        "transformers.generation.configuration_utils": monkeypatches.patch_generation_config,
        "transformers.modeling_utils": monkeypatches.patch_modeling_utils,
        "diffusers.models.modeling_utils": partial(diffusers_patches.patch_model_loading, quantize),
        "diffusers.quantizers.auto": diffusers_patches.patch_quantizer_selection,
        "diffusers.quantizers.pipe_quant_config": diffusers_patches.patch_pipeline_config,
        "diffusers.hooks.group_offloading": diffusers_patches.patch_group_offloading,
        # A hook that is a string is imported only when it runs.
        "transformers.generation.utils": f"{__name__}.transformers.deferred_stop:patch_stop_check",
        "torch.distributed.utils": f"{__name__}.distributed.data_parallel:patch_ddp",
        "torch.distributed.fsdp._fully_shard._fsdp_param_group": f"{__name__}.distributed.data_parallel:patch_fsdp",
        "deepspeed.module_inject.auto_tp": f"{__name__}.distributed.deepspeed_autotp:patch_autotp",
        "peft": f"{__name__}.peft.monkeypatches:patch_peft",
        "trl.trainer.dpo_trainer": f"{__name__}.trl_patches:patch_preference_loss",
        "trl.trainer.callbacks": f"{__name__}.trl_patches:patch_reference_sync",
    }
    for module_name, hook in hooks.items():
        register_post_import_hook(hook, module_name)
