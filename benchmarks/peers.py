"""Each peer, used as its own documentation shows."""

import math
import warnings
from contextlib import ExitStack, contextmanager
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from sklearn.svm import LinearSVC
from sklearn.utils.parallel import Parallel, delayed
from transformers import AutoModelForImageTextToText, AutoProcessor

from ictlens import VCD, noised_inputs
from ictlens.analysis.folds import assign_folds


def _one_head(x, y, fold):
    with warnings.catch_warnings(action="ignore"):
        return np.mean([LinearSVC().fit(x[part], y[part]).score(x[~part], y[~part]) for part in (fold, ~fold)])


def linear_svc(trusted, untrusted, groups=None):
    """Each head's accuracy by scikit-learn, on the folds that `train_probes` uses."""
    x, y = torch.cat([trusted, untrusted]).flatten(1, 2).numpy(), np.arange(2 * len(trusted)) < len(trusted)
    fold = assign_folds(y.tolist(), [*(groups or range(len(trusted)))] * 2).numpy()
    # liblinear releases the GIL, so threads use all cores without copying the data.
    scores = Parallel(-1, prefer="threads")(delayed(_one_head)(x[:, head], y, fold) for head in range(x.shape[1]))
    return torch.tensor(scores).view(trusted.shape[1:3])


class Peers:
    """Each has a copy of the model of its own, in the same dtype and with images prepared the same way."""

    def __init__(self, name, model):
        self.name, self.model, self.device, self.dtype = name, model, model.cfg.device, model.cfg.dtype
        self.path = model.shared_prefix()
        self.processor = AutoProcessor.from_pretrained(name)
        self.options = {"do_image_splitting": False} if model.prompter.family.tiling else {}
        self.hf = AutoModelForImageTextToText.from_pretrained(name, dtype=self.dtype).to(self.device)
        self.projections = [layer.self_attn.o_proj for layer in self.hf.get_decoder().layers]

    @cached_property
    def bridge(self):
        from transformer_lens.model_bridge import TransformerBridge

        return TransformerBridge.boot_transformers(self.name, device=self.device, dtype=self.dtype)

    @cached_property
    def nnsight(self):
        from nnsight import TransformersModel

        return TransformersModel(
            self.name, task="image-text-to-text", dtype=self.dtype, device=self.device, dispatch=True
        )

    def inputs(self, prompts, image, reply=""):
        texts, images = [self.model.prompter.chat(p, 1, reply) for p in prompts], [[Image.open(image).convert("RGB")]]
        options = {"padding": True, "padding_side": "left", "return_tensors": "pt", **self.options}
        return self.processor(text=texts, images=images * len(texts), **options).to(self.device, self.dtype)

    def said(self, logits):
        return [
            text.strip() for text in self.processor.batch_decode(logits.argmax(-1)[:, None], skip_special_tokens=True)
        ]

    # The last token's logits

    def transformers(self, inputs):
        return self.hf(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1]

    def by_bridge(self, inputs):
        rest = dict(inputs)
        return self.bridge(rest.pop("input_ids"), **rest)[:, -1]

    def by_nnsight(self, inputs):
        with self.nnsight.trace(**inputs, logits_to_keep=1, use_cache=False):
            logits = self.nnsight.output.logits[:, -1].save()
        return logits

    def batched(self, forward, prompts, image, size):
        return torch.cat([forward(self.inputs(prompts[at : at + size], image)) for at in range(0, len(prompts), size)])

    def prefix_by_hand(self, prompts, image):
        """The image's KV cache, made once and cropped back after each question."""
        inputs = self.inputs(prompts[:1], image)
        ids = inputs["input_ids"]
        split = int((ids[0] == self.hf.config.image_token_id).nonzero()[-1]) + 1
        start = {**inputs, "input_ids": ids[:, :split], "attention_mask": inputs["attention_mask"][:, :split]}
        cache, logits = self.hf(**start, logits_to_keep=1).past_key_values, []
        for prompt in prompts:
            suffix = torch.tensor([self.path.suffix(prompt)], device=self.device)
            logits.append(self.hf(input_ids=suffix, past_key_values=cache, logits_to_keep=1).logits[0, -1])
            cache.crop(-suffix.shape[1])
        return torch.stack(logits)

    def vcd(self, prompts, image):
        clean = self.inputs(prompts, image)
        noised = dict(clean)
        noised["pixel_values"] = noised_inputs(self.model, "", image=image)["pixel_values"].to(clean["pixel_values"])
        noised["pixel_values"] = noised["pixel_values"].expand_as(clean["pixel_values"])
        logits = self.transformers(clean)
        implausible = logits < logits.amax(-1, keepdim=True) + math.log(VCD().beta)
        return VCD().combine(logits, self.transformers(noised)).masked_fill(implausible, -math.inf)

    # Hooks

    @contextmanager
    def torch_hooks(self, hooks):
        with ExitStack() as stack:
            for layer, hook in hooks.items():
                stack.enter_context(self.projections[layer].register_forward_pre_hook(hook))
            yield

    def steered(self, shift):
        def add(vector):
            def hook(_, args):
                args[0][:, -1] += vector

            return hook

        layers = {head.layer for head in shift.heads}
        return self.torch_hooks({layer: add(shift.at(layer).flatten().to(self.device, self.dtype)) for layer in layers})

    def hooked(self, hook, layers):
        """One of ictlens's hook functions on the input of these layers' `o_proj`, which is their `hook_z`."""
        return self.torch_hooks(dict.fromkeys(layers, lambda _, args: hook(args[0], None)))

    def hooked_by_bridge(self, inputs, hook, layers):
        with self.bridge.hooks(fwd_hooks=[(f"blocks.{layer}.attn.hook_z", hook) for layer in layers]):
            return self.by_bridge(inputs)

    def z_by_transformers(self, inputs, last_only=False):
        kept = []
        with self.torch_hooks(dict.fromkeys(range(len(self.projections)), lambda _, args: kept.append(args[0]))):
            self.hf.model(**inputs, use_cache=False) if last_only else self.hf(**inputs, use_cache=False)
        return torch.stack([z[:, -1] for z in kept], 1)

    def z_by_bridge(self, inputs):
        rest = dict(inputs)
        wanted = [f"blocks.{layer}.attn.hook_z" for layer in range(len(self.projections))]
        cache = self.bridge.run_with_cache(rest.pop("input_ids"), names_filter=wanted, **rest)[1]
        return torch.stack([cache[name][:, -1].flatten(1) for name in wanted], 1)

    def z_by_nnsight(self, inputs):
        core = self.nnsight.model
        layers = (core.text_model if hasattr(core, "text_model") else core.language_model).layers
        with self.nnsight.trace(**inputs, use_cache=False):
            kept = torch.stack([layer.self_attn.o_proj.input for layer in layers], 1).save()
        return kept[:, :, -1]

    def generate(self, prompt, image, tokens, **options):
        inputs = self.inputs([prompt], image)
        output = self.hf.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
        return self.processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    def generate_by_bridge(self, prompt, image, tokens, hooks):
        rest = dict(self.inputs([prompt], image))
        ids = rest.pop("input_ids")
        del rest["attention_mask"]
        with self.bridge.hooks(fwd_hooks=hooks):
            output = self.bridge.generate(ids, max_new_tokens=tokens, do_sample=False, verbose=False, **rest)
        return self.processor.decode(output[0, ids.shape[1] :], skip_special_tokens=True).strip()
