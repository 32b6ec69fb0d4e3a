"""`HookedLVLM`: hook points around an unmodified Hugging Face vision-language model."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.utilities import Slice

from ictlens.core.errors import InputError
from ictlens.core.heads import UNKNOWN_TOWER, Head
from ictlens.core.images import ImageLike
from ictlens.core.interventions import Host
from ictlens.core.model_id import ModelId
from ictlens.core.provenance import Provenance
from ictlens.models.blocks import Block, FinalNorm
from ictlens.models.cache import Cache, StepRecorder
from ictlens.models.config import Config
from ictlens.models.eager import uncompiled
from ictlens.models.families import FAMILIES, UNLISTED
from ictlens.models.generation import Ends, fed_tokens, in_effect, require_one_pass_per_token, settled
from ictlens.models.hookable import Hookable
from ictlens.models.identity import Adapters, Identity
from ictlens.models.inputs import Inputs, Prompter, Prompts, Systems, left_padded
from ictlens.models.loading import Quantize, fewer_pixels, load, require_own_processor
from ictlens.models.memo import ImageMemo
from ictlens.models.messages import is_batch
from ictlens.models.names import NamesFilter
from ictlens.models.parts import Parts, inputs_of
from ictlens.models.points import LivePoint
from ictlens.models.positions import UNKNOWN, Positions
from ictlens.models.private import uncompiled_module
from ictlens.models.resuming import PASS_TOKENS, Origins, holds_stream, is_skipped, is_stream, resumed
from ictlens.models.run import Run
from ictlens.models.selfcheck import self_check, tower_passes
from ictlens.models.taps import on_image_tokens, on_output
from ictlens.models.template import Template
from ictlens.models.videos import VideoLike
from ictlens.models.vision.blocks import Vision
from ictlens.models.vision.points import is_hooked
from ictlens.models.weights import Weights
lazy from ictlens.engine.prefix import PrefixPath
lazy from ictlens.models.vision.boxes import patch_boxes


class HookedLVLM(Weights, Hookable):
    """A vision-language model with TransformerLens's hook points on its language model and its vision tower.

    Args:
        hf_model: A loaded transformers model, which may be quantised, offloaded or wrapped by PEFT. It is
            put in eval mode, and carries torch hooks only while this wrapper has hooks.
        processor: Its processor.
        tiling: False gives one view per image. None follows the checkpoint.
        pad: For LLaVA-1.5: True pads an image to a square, as in its training; False crops its centre.
        max_pixels: For Qwen2-VL and later: larger images are scaled down to this. None follows the checkpoint.
        vision_gradients: Let gradients reach the vision tower and projector, which then run for every pass.
    """

    def __init__(
        self,
        hf_model: Any,
        processor: Any,
        *,
        tiling: bool | None = None,
        pad: bool | None = None,
        max_pixels: int | None = None,
        vision_gradients: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(hf_model, HookedLVLM):
            raise InputError("this model is already a HookedLVLM; use it as it is, or wrap its .hf_model")
        self.parts = parts = Parts.of(uncompiled_module(hf_model))
        if not hasattr(processor, "image_processor"):
            raise InputError(f"a {type(processor).__name__} takes no images; pass the model's AutoProcessor")
        require_own_processor(parts, processor)
        family = FAMILIES.get(parts.full.config.model_type, UNLISTED)
        n_ctx = parts.decoder.config.max_position_embeddings
        template = Template(processor, parts.visual_tokens)
        self.prompter = Prompter(processor, family, parts.image_token, n_ctx, template, tiling, pad, max_pixels)
        self.run = run = Run(parts, template, self._accept_attached)
        self.identity, self.image_memo = Identity(parts), ImageMemo(parts, family, partial(is_hooked, run))
        self.image_memo.gradients = vision_gradients
        self._origins = Origins(parts, self.prompter)
        self.hf_model, self.processor = hf_model, processor

        self.vision: Vision | None = None
        with suppress(LookupError, AttributeError):  # the decoder's hook points do not need the tower's
            self.vision = Vision(run, parts)
        self.hook_embed = LivePoint(run, on_output(parts.full.get_input_embeddings))
        self.hook_image_embed = LivePoint(run, on_image_tokens(parts, run), pos_dim=None)
        self.blocks: Any = nn.ModuleList(Block(run, parts, layer) for layer in range(len(parts.decoder.layers)))
        self.ln_final = FinalNorm(run, parts)
        self.hook_unembed = LivePoint(run, on_output(parts.full.get_output_embeddings))
        self.setup()
        self.eval()
        if family is UNLISTED:
            self_check(self)
            if self.vision and not tower_passes(self):
                self.vision = None
                self.setup()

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
        max_pixels: int | None = None,
        quantize: Quantize | None = None,
        vision_gradients: bool = False,
        **options: Any,
    ) -> HookedLVLM:
        """Load a hub id or a folder, onto a GPU if there is one.

        `dtype` defaults to the checkpoint's on a GPU and to float32 on a CPU. `quantize` is `4bit` or `8bit`, for the
        language model's layers, and needs bitsandbytes. If the checkpoint's own `max_pixels` is more than memory can
        take, a lower one is used, with a warning. `options` (`revision`, `quantization_config`, `max_memory`, ...) go
        to transformers' `from_pretrained`.
        """
        hf_model, processor = load(
            name, dtype=dtype, device=device, device_map=device_map, quantize=quantize, **options
        )
        wrapped = partial(cls, hf_model, processor, tiling=tiling, pad=pad, vision_gradients=vision_gradients)
        model = wrapped(max_pixels=max_pixels)
        lower = None if max_pixels else fewer_pixels(model.prompter, model.cfg, model.parts)
        return wrapped(max_pixels=lower) if lower else model

    def __deepcopy__(self, memo: dict[int, Any]) -> HookedLVLM:
        # Copied hook points would go on watching the original model.
        if self.run.points:
            raise InputError("a model cannot be copied while it has hooks; call reset_hooks() first")
        hf_model, prompter = copy.deepcopy(self.hf_model, memo), self.prompter
        return type(self)(
            hf_model,
            self.processor,
            tiling=prompter.tiling,
            pad=prompter.pad,
            max_pixels=prompter.max_pixels,
            vision_gradients=self.image_memo.gradients,
        )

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
            vision=self.vision.tower.config if self.vision else None,
        )

    @property
    def id(self) -> ModelId:
        """The model's name, shape and sketches of its present weights and adapters. Each use reads every weight."""
        return self._id(None)

    def _id(self, adapters: Adapters | None) -> ModelId:
        cfg = self.cfg
        with self.run.lock:
            return self.identity.model_id(cfg.model_name, cfg.shape, adapters)

    def provenance(self) -> Provenance:
        """This model, and how it prepares images."""
        return self.host().provenance

    def host(self, prompter: Prompter | None = None, adapters: Adapters | None = None) -> Host:
        """The model's shape and provenance, which a shift's `check` compares with its own."""
        cfg, prompter = self.cfg, prompter or self.prompter

        def describe() -> Provenance:
            return Provenance(self._id(adapters), prompter.preprocessing | prompter.image_settings)

        tower = (cfg.vision.shape, cfg.vision.d_model) if cfg.vision else None
        return Host(cfg.model_name, cfg.shape, cfg.d_model, describe, self.names_to_cache, tower)

    def patch_boxes(self, image: ImageLike) -> Float[Tensor, "view patch 4"]:
        """Each tower patch's x0, y0, x1, y1 in pixels of the upright image, in the order in which hooks see them.

        A class token, and a patch that shows only padding, has NaN.
        """
        if self.vision is None:
            raise InputError(UNKNOWN_TOWER)
        return patch_boxes(self.prompter, self.vision.tower, image)

    def all_head_labels(self) -> list[str]:
        """`L0H0`, `L0H1`, ..., in the order of a flattened [layer, head] tensor."""
        return [str(Head(layer, head)) for layer in range(self.cfg.n_layers) for head in range(self.cfg.n_heads)]

    def set_use_attn_result(self, use: bool) -> None:
        """Whether `run_with_cache` keeps `hook_result` by default. Hooks on it work either way."""
        self.caches_results = use

    def set_use_split_qkv_input(self, use: bool) -> None:
        """Whether predicates and the default cache see `hook_q_input` and its kin. By name, they work either way."""
        self.splits_inputs = use

    def shared_prefix(self, preprocessing: Mapping[str, Any] | None = None) -> PrefixPath:
        """The path that runs an image once for many prompts and shifts, optionally prepared another way."""
        known = [*self.prompter.preprocessing, *["max_pixels"] * self.prompter.family.any_size]
        switches = {name: value for name, value in (preprocessing or {}).items() if name in known}
        return PrefixPath(self, replace(self.prompter, **switches))

    def forward(
        self,
        prompts: Prompts,
        *,
        image: ImageLike = None,
        video: VideoLike = None,
        system: Systems | None = None,
        return_type: Literal["logits", "loss", "both"] | None = "logits",
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
        tokens: Prompts | None = None,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
    ) -> Any:
        """Logits [batch, pos, d_vocab]; the mean next-token loss over text tokens; both; or None.

        With `stop_at_layer`, that layer and all after it are not run, and the residual stream comes back.

        With `start_at_layer`, the first argument is the residual stream that enters that layer, and nothing before it
        is run. `tokens` is then what `prepare` returned for the stream's prompt, and `attention_mask` marks its
        padding. Both can be left out for a stream that this model returned or cached.
        """
        if return_type not in ("logits", "loss", "both", None):
            raise InputError(f"return_type={return_type!r}; choose 'logits', 'loss', 'both' or None")
        inputs = self._inputs(prompts, start_at_layer, tokens, attention_mask, image=image, video=video, system=system)
        start = None if start_at_layer is None else self._layer("start_at_layer", start_at_layer)
        stop = None if stop_at_layer is None else self._layer("stop_at_layer", stop_at_layer)
        if stop is not None and stop < (start or 0):
            raise InputError(f"stop_at_layer={stop_at_layer} comes before start_at_layer={start_at_layer}")
        if start is None and self.run.points and self.prompter.family.needs:
            self._origins.note_layout(inputs)
        with self.run.driving(inputs):
            whole = self._from_pixels(inputs) if start is None else resumed(self, prompts, inputs, start)
            if stop is None and return_type is not None:
                logits = whole()
                if return_type == "logits":
                    return logits
                return (logits, self._loss(logits, inputs)) if return_type == "both" else self._loss(logits, inputs)
            stages = [*self.parts.decoder.layers, self.parts.decoder.norm]
            with uncompiled():
                args, _ = inputs_of(self.unembed if stop is None else stages[stop], whole)
            if stop is not None:
                self._origins.note(args[:1], inputs)
                return args[0]
            self.run.finish(skipped=self.hook_unembed)
            return None

    def _layer(self, option: str, layer: int) -> int:
        if abs(layer) > len(self.blocks):
            raise InputError(f"{option}={layer}, but this model has {len(self.blocks)} layers")
        return layer + len(self.blocks) * (layer < 0)

    def _inputs(self, first: Any, start: int | None, tokens: Any, mask: Tensor | None, **shown: Any) -> Inputs:
        """The inputs of a run: those of its prompts, or those that its residual stream was made from."""
        if start is not None:
            return self._origins.inputs_for(first, tokens, mask, **shown)
        if is_stream(first) or tokens is not None or mask is not None:
            raise InputError("a residual stream, tokens= and attention_mask= are for a run with start_at_layer=")
        return self.prepare(first, **shown)

    def _from_pixels(self, inputs: Inputs) -> Callable[[], Tensor]:
        """The function that runs the whole model, and returns its logits."""
        arguments = self.image_memo.encoded(inputs) | {"use_cache": False}
        return lambda: self.hf_model(**arguments).logits

    def _loss(self, logits: Float[Tensor, "batch pos d_vocab"], inputs: Inputs) -> Float[Tensor, ""]:
        ids = inputs["input_ids"].to(logits.device)
        if (ids == UNKNOWN).any():
            raise InputError(f"a loss needs the tokens of the residual stream; {PASS_TOKENS}")
        real = inputs.get("attention_mask", torch.ones_like(ids)).to(logits.device).bool()
        scored = real[:, :-1] & real[:, 1:] & ~self.parts.is_visual(ids[:, 1:])
        return nn.functional.cross_entropy(logits[:, :-1][scored].float(), ids[:, 1:][scored])

    def run_with_cache(  # type: ignore[override]
        self,
        prompts: Prompts,
        *,
        image: ImageLike = None,
        video: VideoLike = None,
        system: Systems | None = None,
        names_filter: NamesFilter | None = None,
        pos_slice: Any = None,
        remove_batch_dim: bool = False,
        return_cache_object: bool = True,
        **options: Any,
    ) -> tuple[Any, Any]:
        """The output of `forward`, and an `ActivationCache`.

        By default it holds `hook_z` and the residual stream; `names_filter` (a name, names or a predicate)
        asks for others. `pos_slice=-1` keeps each row's last real token. `options` are `device`,
        `incl_bwd` and those of `forward`, as in TransformerLens. The vision tower's activations are [view, patch, ...],
        and neither `pos_slice` nor `remove_batch_dim` changes them.
        """
        start, shown = options.get("start_at_layer"), {"image": image, "video": video, "system": system}
        inputs = self._inputs(prompts, start, options.get("tokens"), options.get("attention_mask"), **shown)
        if start is not None:
            options |= shown
            if names_filter is None or callable(names_filter):  # one that is asked for by name must fire
                names, start = self.names_to_cache(names_filter), self._layer("start_at_layer", start)
                names_filter = [name for name in names if not is_skipped(name, start)] or names
        output, activations = super().run_with_cache(
            inputs if start is None else prompts,
            names_filter=names_filter,
            pos_slice=pos_slice,
            remove_batch_dim=remove_batch_dim,
            **options,
        )
        if Slice.unwrap(pos_slice).mode == "identity":
            self._origins.note((each for name, each in activations.items() if holds_stream(name)), inputs)
        if not return_cache_object:
            return output, activations
        cache = Cache(activations, self, has_batch_dim=not remove_batch_dim)
        return output, cache.describe(inputs, Positions(self.run.rows(inputs)), Slice.unwrap(pos_slice))

    def run_with_hooks(  # type: ignore[override]
        self,
        prompts: Prompts,
        *,
        fwd_hooks: Iterable[Any] = (),
        bwd_hooks: Iterable[Any] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        **options: Any,
    ) -> Any:
        """What `forward` gives with these hooks. `options` go to it, `image` among them."""
        only_these = not self.run.points  # then the check on entering their scope serves for the pass too
        with self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts), self.run.driving(checked=only_these):
            return self(prompts, **options)

    def generate(
        self,
        prompts: Prompts,
        *,
        image: ImageLike = None,
        video: VideoLike = None,
        system: Systems | None = None,
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> Any:
        """The reply without the prompt: a string for one prompt or conversation, and a list for a batch.

        `options` go to transformers' `generate`, and may be in a `generation_config`. It is greedy unless they hold
        `do_sample=True`, or a `temperature` above 0, `top_k` or `top_p`, and gives up to 64 tokens unless they say
        otherwise. With `return_dict_in_generate=True`, transformers' own output comes back.
        """
        inputs = left_padded(self.prepare(prompts, image=image, video=video, system=system))
        arguments = settled({**options, "max_new_tokens": max_new_tokens}, inputs.shape[1], self.tokenizer)
        return self._generate(inputs, arguments, as_list=is_batch(prompts))[0]

    def generate_with_cache(
        self,
        prompts: Prompts,
        *,
        image: ImageLike = None,
        video: VideoLike = None,
        system: Systems | None = None,
        max_new_tokens: int | None = None,
        names_filter: NamesFilter | None = None,
        device: Any = None,
        **options: Any,
    ) -> tuple[Any, Cache]:
        """What `generate` returns, and a cache of the prompt and of every generated token but the last.

        The last is never fed to the model. `cache.input_ids` holds the tokens that were.
        """
        inputs = left_padded(self.prepare(prompts, image=image, video=video, system=system))
        arguments = settled({**options, "max_new_tokens": max_new_tokens}, inputs.shape[1], self.tokenizer)
        require_one_pass_per_token(settings := in_effect(arguments, self.parts.full.generation_config))
        steps, ends = StepRecorder(device), Ends(settings)
        arguments |= {"logits_to_keep": 0, "stopping_criteria": [ends]}
        with self.hooks([(name, steps) for name in self.names_to_cache(names_filter)]):
            replies, tokens = self._generate(inputs, arguments, as_list=is_batch(prompts))
        fed = fed_tokens(inputs, self.prompter.reply_lengths(inputs), tokens, ends)
        return replies, Cache(steps.joined(), self).describe(fed, Positions(self.run.rows(fed)), Slice(None), inputs)

    def _generate(self, inputs: Inputs, arguments: dict[str, Any], *, as_list: bool) -> tuple[Any, Tensor]:
        """What `generate` returns, and the ids of prompts and replies."""
        with self.run.driving(inputs), torch.no_grad():
            output = self.hf_model.generate(**self.image_memo.encoded(inputs), **arguments)
        if not isinstance(output, Tensor):
            return output, output.sequences
        texts = self.tokenizer.batch_decode(output[:, inputs.shape[1] :], skip_special_tokens=True)
        replies = [text.strip() for text in texts]
        return replies if as_list or len(replies) > 1 else replies[0], output
