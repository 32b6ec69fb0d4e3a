"""The options of `generate`, and the tokens that come back."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, StoppingCriteria, StoppingCriteriaList, StopStringCriteria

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


def settled(options: Mapping[str, Any], prompt_length: int, tokenizer: Any) -> dict[str, Any]:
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
        "max_new_tokens": config.max_length - prompt_length if config.max_length else _NEW_TOKENS,
    }
    vars(config).update({name: value for name, value in defaults.items() if getattr(config, name) is None})
    if config.max_new_tokens < 1:
        raise InputError(f"no room is left for a reply to {prompt_length} tokens; pass max_new_tokens=1 or more")
    config.max_length = None
    return {"tokenizer": tokenizer, **arguments, "generation_config": config}


def in_effect(arguments: Mapping[str, Any], checkpoint: GenerationConfig) -> dict[str, Any]:
    """Every setting of a generation by name: those from `settled`, and the checkpoint's where they leave one open."""
    chosen = {name: value for name, value in vars(arguments["generation_config"]).items() if value is not None}
    return {**vars(checkpoint), **chosen, **arguments}


def require_one_pass_per_token(settings: Mapping[str, Any]) -> None:
    """Refuse ways of generating whose activations are not those of the prompt and the reply."""
    if settings["num_beams"] > 1:
        raise InputError("beam search reorders its rows, so their activations cannot be joined; use num_beams=1")
    if (cache := settings.get("past_key_values")) is not None and cache.get_seq_length():
        raise InputError("the tokens in past_key_values are not run, so activations cannot be joined; leave it out")
    if extra := [name for name in _EXTRA_PASSES if settings.get(name) not in (None, 0, 1 if "scale" in name else 0)]:
        raise InputError(
            f"{extra[0]} runs tokens that are in no reply, so activations cannot be joined; "
            f"leave it out of the options and of model.hf_model.generation_config"
        )


class Ends(StoppingCriteria):
    """A generation's ways to stop, noting when each row does. The ids cannot tell that, since any may be a real one."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._criteria = StoppingCriteriaList(settings.get("stopping_criteria", ()))
        if settings.get("eos_token_id") is not None:
            self._criteria.append(EosTokenCriteria(settings["eos_token_id"]))
        if settings.get("stop_strings"):
            self._criteria.append(StopStringCriteria(settings["tokenizer"], settings["stop_strings"]))
        self._steps: list[Tensor] = []

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self._steps.append(self._criteria(input_ids, scores, **kwargs))
        return self._steps[-1]

    @property
    def ended(self) -> Bool[Tensor, "row step"]:
        """True from the token that ended a row onwards."""
        return torch.stack(self._steps, 1).cumsum(1) > 0


def fed_tokens(inputs: Inputs, begun: Sequence[int], tokens: Int[Tensor, "row pos"], ends: Ends) -> Inputs:
    """All tokens that the model was fed, which leaves out the last, masked from each row's end on.

    `begun` counts the tokens of a reply that each row of `inputs` held already.
    """
    repeats, fed_steps = len(tokens) // inputs.shape[0], tokens.shape[1] - inputs.shape[1] - 1
    prompt_mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).repeat_interleave(repeats, 0)
    going = ~ends.ended[:, :fed_steps]
    fed = Inputs({"input_ids": tokens[:, :-1], "attention_mask": torch.cat([prompt_mask, going.long()], 1)})
    fed.images, fed.contents = inputs.images, [row for row in inputs.contents for _ in range(repeats)]
    fed.reply_lengths = [begun[row // repeats] + new for row, new in enumerate(going.sum(1).tolist())]
    return fed
