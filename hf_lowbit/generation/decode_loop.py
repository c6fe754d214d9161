"""The loop of greedy and sampled generation on a CPU. Transformers' own spends over a millisecond on each token."""

from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from hf_lowbit.kernels.ir import UnsupportedGraphError
from hf_lowbit.runtime.compiled_module import validated_versions

from .sampling import optimize_processor, select_tokens
from .stopping import StopPrecheck
from .token_stream import TokenStream

_MAX_STREAM_LENGTH = 256  # tokens, for which the cache reserves capacity at once
_MIN_STREAM_LENGTH = 16  # between the two, a stream is as long as the sequence, which bounds the unused capacity


class _StepRunner:
    """Computes the logits after each new token: with a `TokenStream` while the model allows one, else by `forward`."""

    def __init__(self, model: Any, arguments: dict[str, Any], max_length: int) -> None:
        self.arguments = arguments
        self._model = model
        self._max_length = max_length
        self._stream: TokenStream | None = None
        self._may_stream = True

    def _extend_arguments(self, token_count: int) -> dict[str, Any]:
        """Return the arguments with the mask and the positions of `token_count` more tokens."""
        return self._model._update_model_kwargs_for_generation({}, dict(self.arguments), num_new_tokens=token_count)

    def read_logits(self, outputs: Any) -> Tensor:
        if "cache" in outputs:
            self.arguments["cache"] = outputs["cache"]
        return outputs.logits[:, -1]

    def _prepare_inputs(self, ids: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
        inputs = self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **arguments)
        return inputs | {"return_dict": True}

    def _start_stream(self, ids: Tensor) -> None:
        length = ids.shape[1]
        step_count = max(1, min(_MAX_STREAM_LENGTH, max(_MIN_STREAM_LENGTH, length), self._max_length - length))
        mask = self._extend_arguments(step_count).get("attention_mask")
        try:
            self._stream = TokenStream(
                self._model, self._prepare_inputs(ids, self._extend_arguments(1)), mask, step_count
            )
        except UnsupportedGraphError:
            self._may_stream = False

    def compute_logits(self, ids: Tensor, tokens: list[int]) -> Tensor:
        stream = self._stream
        if stream and not (stream.can_continue() and (validated_versions.get() is not None or stream.is_unchanged())):
            self.close_stream()
        if self._stream is None and self._may_stream:
            self._start_stream(ids)
        if self._stream is not None and (logits := self._stream.compute_logits(tokens)) is not None:
            if validated_versions.get() is None:  # the caller's code runs between tokens
                self._stream.update_cache()
            return logits
        self.close_stream()
        self.arguments = self._extend_arguments(1)
        return self.read_logits(self._model(**self._prepare_inputs(ids, self.arguments)))

    def close_stream(self) -> None:
        if self._stream is not None and self._stream.token_count:
            self._stream.update_cache()
            self.arguments = self._extend_arguments(self._stream.token_count)
        self._stream = None


def sample_tokens(
    model: Any, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, arguments: dict[str, Any]
) -> Any:
    """Return what `GenerationMixin._sample` does, for a decoder with a cache that records no attentions or states."""
    runner = _StepRunner(model, arguments, criteria.max_length or ids.shape[1] + _MAX_STREAM_LENGTH)
    logits = runner.read_logits(model._prefill(ids, config, arguments, is_first_iteration=not config.is_assistant))
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    optimized_processors = list(map(optimize_processor, processors))
    precheck = StopPrecheck(criteria)
    is_finished = [False] * len(ids)
    pad_id = int(config._pad_token_tensor) if any(hasattr(each, "eos_token_id") for each in criteria) else None
    runs_callbacks = validated_versions.get() is None  # they may edit the other processors and criteria, and `ids`
    try:
        while True:
            scores = logits.to("cpu", torch.float32, copy=True)
            if all_logits is not None:
                all_logits += (scores.clone(),)
            for processor in optimized_processors:
                scores = processor(ids, scores)
            if all_scores is not None:
                all_scores += (scores,)
            tokens = select_tokens(scores, config.do_sample)
            if pad_id is not None and True in is_finished:
                tokens = [pad_id if is_done else token for token, is_done in zip(tokens, is_finished, strict=True)]
            ids = torch.from_numpy(np.column_stack((ids.numpy(), tokens)))
            if runs_callbacks:
                precheck = StopPrecheck(criteria)
            if precheck.may_stop(ids.shape[1], tokens):
                is_finished = list(map(or_, is_finished, criteria(ids, all_scores).tolist()))
            if streamer is not None:
                streamer.put(ids[:, -1].clone())
            if all(is_finished):
                break
            if runs_callbacks:
                tokens = ids[:, -1].tolist()
                optimized_processors = list(map(optimize_processor, processors))
            logits = runner.compute_logits(ids, tokens)
    finally:
        runner.close_stream()
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return ids
    return GenerateDecoderOnlyOutput(
        sequences=ids, scores=all_scores, logits=all_logits, cache=runner.arguments["cache"]
    )
