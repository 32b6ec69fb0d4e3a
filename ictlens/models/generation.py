"""The options of `generate`, and the tokens that come back."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import GenerationConfig

from ictlens.core.errors import InputError
from ictlens.models.inputs import Inputs

_NEW_TOKENS = 64
_EXTRA_PASSES = (
    "assistant_model",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "guidance_scale",
    "penalty_alpha",
)


def settled(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for transformers' `generate`, with all settings in one `generation_config`.

    What the caller sets holds, as an option or in a config. The checkpoint's own config never turns on sampling
    or beams, and never changes what comes back.
    """
    given = {name: value for name, value in options.items() if value is not None and name != "verbose"}
    config = copy.deepcopy(given.pop("generation_config", None) or GenerationConfig())
    arguments = {name: value for name, value in given.items() if not hasattr(config, name)}
    vars(config).update({name: value for name, value in given.items() if name not in arguments})
    defaults = {
        "do_sample": config.temperature != 0 and any((config.temperature, config.top_k, config.top_p)),
        "num_beams": 1,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
        "max_new_tokens": None if config.max_length else _NEW_TOKENS,
    }
    vars(config).update({name: value for name, value in defaults.items() if getattr(config, name) is None})
    return {**arguments, "generation_config": config}


def require_one_pass_per_token(arguments: Mapping[str, Any]) -> None:
    """Refuse ways of generating whose activations belong to no reply."""
    settings = {**vars(arguments["generation_config"]), **arguments}
    if settings["num_beams"] > 1:
        raise InputError("beam search reorders its rows, so their activations cannot be joined; use num_beams=1")
    if extra := [name for name in _EXTRA_PASSES if settings.get(name) not in (None, 0, 1 if "scale" in name else 0)]:
        raise InputError(f"{extra[0]} runs tokens that are in no reply, so activations cannot be joined; leave it out")


def fed_tokens(inputs: Inputs, tokens: Int[Tensor, "row pos"], ends: Any) -> Inputs:
    """All tokens that the model was fed, which leaves out the last, masked from each row's end token on."""
    repeats, length = len(tokens) // inputs.shape[0], inputs.shape[1]
    prompt_mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).repeat_interleave(repeats, 0)
    reply = tokens[:, length:-1]
    ended = torch.isin(reply, reply.new_tensor([] if ends is None else ends)).cumsum(1) > 0
    fed = Inputs({"input_ids": tokens[:, :-1], "attention_mask": torch.cat([prompt_mask, (~ended).long()], 1)})
    fed.images = inputs.images
    if inputs.reply_lengths is not None:
        given = [each for each in inputs.reply_lengths for _ in range(repeats)]
        fed.reply_lengths = [had + new for had, new in zip(given, (~ended).sum(1).tolist(), strict=True)]
    return fed
