"""`HookedLVLM`: hook points around an unmodified Hugging Face vision-language model."""

import copy
import os
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.utilities import Slice

from ictlens.core.errors import InputError
from ictlens.core.heads import Head, ModelId
from ictlens.core.images import ImageLike
from ictlens.engine.prefix import PrefixPath
from ictlens.models.blocks import Block, FinalNorm
from ictlens.models.cache import Cache, StepRecorder, take_positions
from ictlens.models.config import Config
from ictlens.models.families import FAMILIES, UNLISTED
from ictlens.models.hookable import Hookable
from ictlens.models.inputs import Inputs, Prompter, Prompts, left_padded
from ictlens.models.loading import load
from ictlens.models.names import NamesFilter
from ictlens.models.parts import Parts, inputs_of
from ictlens.models.points import LivePoint
from ictlens.models.run import Run
from ictlens.models.selfcheck import self_check
from ictlens.models.taps import on_image_tokens, on_output
from ictlens.models.weights import Weights


class HookedLVLM(Weights, Hookable):
    """A vision-language model with TransformerLens's hook points on its language model.

    Args:
        hf_model: A loaded transformers model, which may be quantised, offloaded or wrapped by PEFT. It is
            put in eval mode, and carries torch hooks only while this wrapper has hooks.
        processor: Its processor.
        tiling: False gives one view per image. None follows the checkpoint.
        pad: For LLaVA-1.5: True pads an image to a square, as in its training; False crops its centre.
    """

    def __init__(self, hf_model: Any, processor: Any, *, tiling: bool | None = None, pad: bool | None = None) -> None:
        super().__init__()
        if isinstance(hf_model, HookedLVLM):
            raise InputError("this model is already a HookedLVLM; use it as it is, or wrap its .hf_model")
        self.parts = parts = Parts.of(hf_model)
        if not hasattr(processor, "image_processor"):
            raise InputError(f"a {type(processor).__name__} takes no images; pass the model's AutoProcessor")
        family = FAMILIES.get(parts.full.config.model_type, UNLISTED)
        n_ctx = parts.decoder.config.max_position_embeddings
        self.prompter = Prompter(processor, family, parts.image_token, n_ctx, tiling, pad)
        self.hf_model, self.processor = hf_model, processor

        self.run = run = Run(parts.core)
        self.hook_embed = LivePoint(run, on_output(parts.full.get_input_embeddings))
        self.hook_image_embed = LivePoint(run, on_image_tokens(parts.decoder, run, parts.image_token), pos_dim=None)
        self.blocks: Any = nn.ModuleList(Block(run, parts, layer) for layer in range(len(parts.decoder.layers)))
        self.ln_final = FinalNorm(run, parts)
        self.hook_unembed = LivePoint(run, on_output(parts.full.get_output_embeddings))
        self.setup()
        self.eval()
        if family is UNLISTED:
            self_check(self)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        device_map: Any = None,
        tiling: bool | None = None,
        pad: bool | None = None,
        **options: Any,
    ) -> HookedLVLM:
        """Load a hub id or a folder, onto a GPU if there is one.

        `dtype` defaults to the checkpoint's on a GPU and to float32 on a CPU. `options` (`revision`,
        `quantization_config`, `max_memory`, ...) go to transformers' `from_pretrained`.
        """
        hf_model, processor = load(name, dtype=dtype, device=device, device_map=device_map, **options)
        return cls(hf_model, processor, tiling=tiling, pad=pad)

    def __deepcopy__(self, memo: dict[int, Any]) -> HookedLVLM:
        # Copied hook points would go on watching the original model.
        if self.list_hooks():
            raise InputError("a model cannot be copied while it has hooks; call reset_hooks() first")
        hf_model, prompter = copy.deepcopy(self.hf_model, memo), self.prompter
        return type(self)(hf_model, self.processor, tiling=prompter.tiling, pad=prompter.pad)

    def __repr__(self) -> str:
        cfg = self.cfg
        shape = f"{cfg.n_layers} layers x {cfg.n_heads} heads x {cfg.d_head}"
        return f"HookedLVLM({cfg.model_name}: {shape}, {cfg.dtype} on {cfg.device})"

    @property
    def cfg(self) -> Config:
        """Sizes, device and dtype."""
        parts = self.parts
        text, layer = parts.decoder.config, parts.decoder.layers[0]
        return Config(
            model_name=parts.full.config.name_or_path or type(parts.full).__name__,
            family=self.prompter.family.name,
            n_layers=len(self.blocks),
            n_heads=text.num_attention_heads,
            n_key_value_heads=text.num_key_value_heads,
            d_head=layer.self_attn.head_dim,
            d_model=text.hidden_size,
            d_mlp=text.intermediate_size,
            d_vocab=text.vocab_size,
            n_ctx=self.prompter.n_ctx,
            device=parts.device,
            dtype=parts.dtype,
        )

    @cached_property
    def id(self) -> ModelId:
        """What tells this model from others, so that steering is never used on the wrong one."""
        cfg = self.cfg
        return ModelId(cfg.model_name, (cfg.n_layers, cfg.n_heads, cfg.d_head), self.parts.fingerprint())

    def all_head_labels(self) -> list[str]:
        """`L0H0`, `L0H1`, ..., in the order of a flattened [layer, head] tensor."""
        return [str(Head(layer, head)) for layer in range(self.cfg.n_layers) for head in range(self.cfg.n_heads)]

    def set_use_attn_result(self, use: bool) -> None:
        """Whether `run_with_cache` keeps `hook_result` by default. Hooks on it work either way."""
        self.caches_results = use

    def shared_prefix(self, preprocessing: dict[str, bool] | None = None) -> PrefixPath:
        """The path that runs an image once for many prompts and shifts, optionally prepared another way."""
        switches: dict[str, Any] = {
            name: value for name, value in (preprocessing or {}).items() if name in self.prompter.preprocessing
        }
        return PrefixPath(self, self.parts, self.run, replace(self.prompter, **switches))

    def forward(
        self,
        prompts: Prompts,
        *,
        image: ImageLike = None,
        return_type: Literal["logits", "loss", "both"] | None = "logits",
        stop_at_layer: int | None = None,
    ) -> Any:
        """Logits [batch, pos, d_vocab]; the mean next-token loss over text tokens; both; or None.

        With `stop_at_layer`, that layer and all after it are not run, and the residual stream comes back.
        """
        if return_type not in ("logits", "loss", "both", None):
            raise InputError(f"return_type={return_type!r}; choose 'logits', 'loss', 'both' or None")
        inputs = self.prepare(prompts, image=image)
        with self.run.driving():
            if stop_at_layer is None and return_type is not None:
                logits = self.hf_model(**{**inputs, "use_cache": False}).logits
                if return_type == "logits":
                    return logits
                return (logits, self._loss(logits, inputs)) if return_type == "both" else self._loss(logits, inputs)
            stages = [*self.parts.decoder.layers, self.parts.decoder.norm]
            if stop_at_layer is None:
                stop = self.unembed
            elif abs(stop_at_layer) < len(stages):
                stop = stages[stop_at_layer - (stop_at_layer < 0)]
            else:
                raise InputError(f"stop_at_layer={stop_at_layer}, but this model has {len(self.blocks)} layers")
            args, _ = inputs_of(stop, lambda: self.hf_model(**{**inputs, "use_cache": False}))
            return None if stop_at_layer is None else args[0]

    def _loss(self, logits: Float[Tensor, "batch pos d_vocab"], inputs: Inputs) -> Float[Tensor, ""]:
        ids = inputs["input_ids"].to(logits.device)
        real = inputs.get("attention_mask", torch.ones_like(ids)).to(logits.device).bool()
        scored = real[:, :-1] & real[:, 1:] & (ids[:, 1:] != self.parts.image_token)
        return nn.functional.cross_entropy(logits[:, :-1][scored].float(), ids[:, 1:][scored])

    def run_with_cache(  # type: ignore[override]
        self,
        prompts: Prompts,
        *,
        image: ImageLike = None,
        names_filter: NamesFilter | None = None,
        pos_slice: Any = None,
        remove_batch_dim: bool = False,
        return_cache_object: bool = True,
        **options: Any,
    ) -> tuple[Any, Any]:
        """The output of `forward`, and an `ActivationCache`.

        By default it holds `hook_z` and the residual stream; `names_filter` (a name, names or a predicate)
        asks for others. `pos_slice=-1` keeps each row's last real token. `options` are `device`,
        `incl_bwd`, `return_type` and `stop_at_layer`, as in TransformerLens.
        """
        inputs = self.prepare(prompts, image=image)
        output, activations = super().run_with_cache(
            inputs,
            names_filter=names_filter,
            pos_slice=pos_slice,
            remove_batch_dim=remove_batch_dim,
            **options,
        )
        cache = Cache(activations, self, has_batch_dim=not remove_batch_dim)
        mask, wanted = inputs.get("attention_mask"), Slice.unwrap(pos_slice)
        cache.input_ids = take_positions(inputs["input_ids"], 1, wanted, mask)
        cache.attention_mask = None if mask is None else take_positions(mask, 1, wanted, mask)
        return output, cache if return_cache_object else activations

    def generate(self, prompts: Prompts, *, image: ImageLike = None, max_new_tokens: int = 64, **options: Any) -> Any:
        """The reply without the prompt: a string for one prompt, a list for a list or a batch of several.

        `options` go to transformers' `generate`. It is greedy unless they hold `do_sample=True`, or a
        `temperature` above 0, `top_k` or `top_p`.
        """
        return self._generate(prompts, image, {**options, "max_new_tokens": max_new_tokens})[0]

    def generate_with_cache(
        self,
        prompts: Prompts,
        *,
        image: ImageLike = None,
        max_new_tokens: int = 64,
        names_filter: NamesFilter | None = None,
        device: Any = None,
        **options: Any,
    ) -> tuple[Any, Cache]:
        """What `generate` returns, and a cache of the prompt and of every generated token but the last.

        The last is never fed to the model. `cache.input_ids` holds the tokens that were.
        """
        if options.get("num_beams", 1) > 1:
            raise InputError("beam search reorders its rows, so their activations cannot be joined")
        steps = StepRecorder(device)
        options = {"cache_implementation": "dynamic" if options.get("use_cache", True) else None, **options}
        with self.hooks([(name, steps) for name in self.names_to_cache(names_filter)]):
            replies, tokens = self._generate(
                prompts, image, {**options, "max_new_tokens": max_new_tokens, "logits_to_keep": 0}
            )
        cache = Cache(steps.joined(), self)
        cache.input_ids = tokens[:, :-1]
        if (pad := self.tokenizer.pad_token_id) is not None:
            cache.attention_mask = (cache.input_ids != pad).long()
        return replies, cache

    def _generate(self, prompts: Prompts, image: ImageLike, options: dict[str, Any]) -> tuple[Any, Tensor]:
        inputs = left_padded(self.prepare(prompts, image=image))
        options = {name: value for name, value in options.items() if name != "verbose"}  # TransformerLens's bar
        sampling = options.get("temperature") != 0 and any(map(options.get, ("temperature", "top_k", "top_p")))
        with self.run.driving(prompt_length=inputs.shape[1]):
            tokens = self.hf_model.generate(**inputs, **{"do_sample": sampling, **options})
        texts = self.tokenizer.batch_decode(tokens[:, inputs.shape[1] :], skip_special_tokens=True)
        replies = [text.strip() for text in texts]
        return replies[0] if len(replies) == 1 and not isinstance(prompts, list | tuple) else replies, tokens
