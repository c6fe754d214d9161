"""Talk to a model. A float one is quantized as it loads.

Type /reset to start again, and /exit or Ctrl-D to leave. Ctrl-C cuts a reply short. Piped input is read as one
message a line. A model with no chat template continues each message as plain text.

  hf-lowbit chat HuggingFaceTB/SmolLM2-135M-Instruct
  hf-lowbit chat smol-int4 --prompt "Name three rivers." --temperature 0
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, TextStreamer

from hf_lowbit.config import LowBitConfig
from hf_lowbit.model_introspection import get_cache_kwargs, get_config_value

from . import model_arguments
from .output import print_error, print_json, print_status

_CONTROL_CHARACTERS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})  # terminal escape codes


class MessageTooLongError(ValueError):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model_arguments(parser)
    model_arguments.add_size_arguments(parser)
    add = parser.add_argument_group("conversation").add_argument
    add("-p", "--prompt", metavar="TEXT", help="answer this one message, and exit")
    add("--system", metavar="TEXT", help="the system message")
    add(
        "--max-new-tokens",
        type=model_arguments.parse_count,
        default=512,
        metavar="N",
        help="in one reply (default: 512)",
    )
    add(
        "--temperature",
        type=model_arguments.parse_non_negative_float,
        metavar="T",
        help="0 is greedy decoding (default: the model's)",
    )
    add(
        "--top-p",
        type=model_arguments.parse_non_negative_float,
        metavar="P",
        help="the cumulative probability for nucleus sampling",
    )
    add("--seed", type=int, help="the random seed for sampling")


class _Streamer(TextStreamer):
    """Prints a reply as it is generated, and records its tokens in case it is interrupted."""

    def __init__(self, tokenizer: Any, prints_text: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.prints_text = prints_text
        self.tokens: list[int] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.tokens += value.flatten().tolist()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.prints_text:
            print(text.translate(_CONTROL_CHARACTERS), end="\n" if stream_end else "", flush=True)


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._options = options
        self._system = [] if options.system is None else [{"role": "system", "content": options.system}]
        self._context_length = get_config_value(model, "max_position_embeddings", sys.maxsize)
        self._sampling = {
            name: value for name in ("temperature", "top_p") if (value := vars(options)[name]) is not None
        }
        if self._sampling:
            self._sampling = {"do_sample": False} if options.temperature == 0 else {"do_sample": True, **self._sampling}
        self.reset()

    def reset(self) -> None:
        self._turns: list[dict[str, str]] = []
        self._cache: dict[str, Any] = {}
        self._cached_ids: list[int] = []  # the tokens in the KV cache

    def _encode(self, turns: list[dict[str, str]]) -> list[int]:
        if self._tokenizer.chat_template is None:
            return self._tokenizer("\n".join(turn["content"] for turn in (*self._system, turns[-1]))).input_ids
        return self._tokenizer.apply_chat_template(self._system + turns, add_generation_prompt=True)["input_ids"]

    def _truncate_history(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """Drop the oldest exchanges until the context has capacity for a reply."""
        max_prompt_length = self._context_length - min(self._options.max_new_tokens, self._context_length // 4)
        while len(ids := self._encode(turns)) > max_prompt_length and len(turns) > 1:
            turns = turns[2:]
        if len(ids) >= self._context_length:
            raise MessageTooLongError(
                f"The message takes {len(ids):,} tokens, and the model reads {self._context_length:,}."
            )
        return turns, ids

    def generate_reply(self, message: str) -> dict[str, Any]:
        turns, ids = self._truncate_history([*self._turns, {"role": "user", "content": message}])
        if len(turns) <= len(self._turns) and self._tokenizer.chat_template is not None:
            print_status("(The start of the conversation no longer fits, and was forgotten.)")
        extends_cache = len(ids) > len(self._cached_ids) and ids[: len(self._cached_ids)] == self._cached_ids
        cache = self._cache if extends_cache else {}
        self._cache = {}
        self._cached_ids = []
        inputs = torch.tensor([ids], device=self._model.device)
        streamer = _Streamer(self._tokenizer, not self._options.json)
        start_time = time.perf_counter()
        try:
            output = self._model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(self._options.max_new_tokens, self._context_length - len(ids)),
                max_length=None,
                num_beams=1,
                pad_token_id=get_config_value(self._model, "pad_token_id", self._tokenizer.eos_token_id),
                streamer=streamer,
                return_dict_in_generate=True,
                **self._sampling,
                **cache,
            )
        except KeyboardInterrupt:
            streamer.end()
            if not _is_interactive(self._options):
                raise
        else:
            for name, output_cache in get_cache_kwargs(output).items():
                if type(output_cache) is DynamicCache and not any(
                    getattr(output_cache, "is_linear", ())
                ):  # supports multi-token extension
                    self._cache = {name: output_cache}
                    self._cached_ids = output.sequences[0, : output_cache.get_seq_length()].tolist()
        text = self._tokenizer.decode(streamer.tokens, skip_special_tokens=True)
        self._turns = [*turns, {"role": "assistant", "content": text}]
        seconds = time.perf_counter() - start_time
        return {"reply": text, "prompt_tokens": len(ids), "new_tokens": len(streamer.tokens), "seconds": seconds}


def _is_interactive(options: argparse.Namespace) -> bool:
    return options.prompt is None and sys.stdin.isatty()


def _read_messages(options: argparse.Namespace) -> Iterator[str]:
    if not _is_interactive(options):
        yield from chain([sys.stdin.readline().removeprefix("\ufeff")], sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` its line editing and history
    print_status("Type /reset to start again, and /exit or Ctrl-D to leave.")
    with suppress(EOFError):
        while True:
            yield input("" if options.json else "\n> ")


def run_command(options: argparse.Namespace) -> None:
    if options.top_p is not None and options.top_p > 1:
        raise ValueError(f"--top-p must be from 0 to 1, not {options.top_p}.")
    if options.prompt is not None and not options.prompt.strip():
        raise ValueError("--prompt is empty.")
    model_arguments.read_causal_config(options)
    config = LowBitConfig(options.qtype, bits=options.bits)
    tokenizer = model_arguments.load_tokenizer(options)
    conversation = Conversation(model_arguments.load_model(options, config), tokenizer, options)
    if tokenizer.chat_template is None:
        print_status("This model has no chat template, so it continues each message as plain text.")
    if options.seed is not None:
        torch.manual_seed(options.seed)
    for message in filter(
        None, map(str.strip, _read_messages(options) if options.prompt is None else [options.prompt])
    ):
        if message == "/exit":
            break
        if message == "/reset":
            conversation.reset()
            continue
        try:
            result = conversation.generate_reply(message)
        except MessageTooLongError as error:
            if not _is_interactive(options):
                raise
            print_error(str(error))
            continue
        if options.json:
            print_json(result)
        elif _is_interactive(options) and not options.quiet:
            print_status(f"[{result['new_tokens']} tokens, {result['new_tokens'] / result['seconds']:.1f} per second]")
