"""The slow, obvious way: the bare Hugging Face model, one question at a time, with plain torch hooks."""

from contextlib import ExitStack

import torch
from PIL import Image

from ictlens import Shift


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_device=False)


def random_shift(model, seed, positions="last", scale=0.5):
    vectors = torch.randn(model.id.shape, generator=torch.Generator().manual_seed(seed))
    return Shift(scale * vectors, positions)


def inputs_for(model, prompt, image, reply=""):
    if image is not None and not isinstance(image, Image.Image):
        with Image.open(image) as file:
            image = file.convert("RGB")
    content = [*[{"type": "image"}] * (image is not None), {"type": "text", "text": prompt}]
    text = model.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    options = {} if image is None else {"images": [[image]]}
    if model.prompter.tiling is not None:
        options[model.prompter.family.tiling] = model.prompter.tiling
    return dict(model.processor(text=[text + reply], return_tensors="pt", **options).to(model.cfg.device))


def extended(inputs, tokens):
    tokens = torch.tensor([list(tokens)], dtype=torch.long, device=inputs["input_ids"].device)
    more = {"input_ids": tokens, "attention_mask": tokens * 0 + 1}
    more |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), tokens * 0)
    return {name: torch.cat([value, more[name]], 1) if name in more else value for name, value in inputs.items()}


@torch.no_grad()
def run(model, inputs, tokens=(), shift=None, **options):
    """The output for a prompt and some generated tokens, with no KV cache; and each layer's last `z`."""
    start = 0 if shift is not None and shift.positions == "all" else inputs["input_ids"].shape[1] - 1
    z = []

    def add(x, layer, site):
        x = x.clone()
        if shift is not None and shift.site == site:
            x[:, start:] += shift.vectors[layer].flatten().to(x)
        return x

    with ExitStack() as stack:
        for layer, block in enumerate(model.hf_model.get_decoder().layers):
            projection = block.self_attn.o_proj
            stack.enter_context(projection.register_forward_pre_hook(lambda _, a, i=layer: (add(a[0], i, "z"),)))
            stack.enter_context(projection.register_forward_hook(lambda _, a, y, i=layer: add(y, i, "attn_out")))
            stack.enter_context(projection.register_forward_pre_hook(lambda _, a: z.append(a[0][0, -1].cpu())))
        output = model.hf_model(**extended(inputs, tokens), use_cache=False, **options)
    return output, torch.stack(z).view(model.id.shape)


def next_logits(model, inputs, tokens=(), shift=None):
    return run(model, inputs, tokens, shift)[0].logits[0, -1]


def ends(model):
    tokens = model.hf_model.generation_config.eos_token_id
    return tokens if isinstance(tokens, list) else [tokens]


def text(model, tokens):
    return model.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def decode(model, choose, length):
    tokens = []
    while len(tokens) < length and not (tokens and tokens[-1] in ends(model)):
        tokens.append(int(choose(tokens)))
    return text(model, tokens)


def greedy(model, inputs, length, shift=None):
    return decode(model, lambda tokens: next_logits(model, inputs, tokens, shift).argmax(), length)


def margin(model, logits):
    tokenizer = model.processor.tokenizer
    if not hasattr(tokenizer, "words_for_tests"):
        words = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        tokenizer.words_for_tests = [word.removeprefix(" ") for word in words]
    yes, no = (
        logits.softmax(-1)[[i for i, word in enumerate(tokenizer.words_for_tests) if word in forms]].sum()
        for forms in (("yes", "Yes", "YES"), ("no", "No", "NO"))
    )
    return float(yes.log() - no.log())
