"""A small checkpoint in Qwen-VL's published layout, and a slow forward pass over its raw tensors."""

import base64
import json

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

WIDTH, D_MODEL, HEADS, LAYERS, MLP, VISUAL_HEADS, VISUAL_LAYERS, SIZE, PATCH = 24, 256, 4, 3, 40, 3, 2, 56, 14
PIECES = [bytes([byte]) for byte in range(256)] + [b"Ye", b"Yes", b"No", b"ye", b"yes", b"no", b" Yes", b" No"]
IMG = len(PIECES) + 214
VOCAB = IMG + 8


def _shapes(n_queries):
    shapes = {"transformer.wte.weight": (VOCAB, D_MODEL), "transformer.ln_f.weight": (D_MODEL,)}
    shapes["lm_head.weight"] = (VOCAB, D_MODEL)
    layer = {
        "ln_1.weight": (D_MODEL,),
        "ln_2.weight": (D_MODEL,),
        "attn.c_attn.weight": (3 * D_MODEL, D_MODEL),
        "attn.c_attn.bias": (3 * D_MODEL,),
        "attn.c_proj.weight": (D_MODEL, D_MODEL),
        "mlp.w1.weight": (MLP, D_MODEL),
        "mlp.w2.weight": (MLP, D_MODEL),
        "mlp.c_proj.weight": (D_MODEL, MLP),
    }
    shapes |= {f"transformer.h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    hidden = int(WIDTH * 4.9231)
    block = {"ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.in_proj": (3 * WIDTH, WIDTH), "attn.out_proj": (WIDTH, WIDTH)}
    block |= {"mlp.c_fc": (hidden, WIDTH), "mlp.c_proj": (WIDTH, hidden)}
    biased = {f"transformer.resblocks.{i}.{name}": shape for i in range(VISUAL_LAYERS) for name, shape in block.items()}
    biased |= {"ln_pre": (WIDTH,), "attn_pool.attn.out_proj": (D_MODEL, D_MODEL)}
    biased |= dict.fromkeys(("ln_post", "attn_pool.ln_q", "attn_pool.ln_kv"), (D_MODEL,))
    visual = {f"{name}.weight": shape for name, shape in biased.items()}
    visual |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    visual |= {
        "conv1.weight": (WIDTH, 3, PATCH, PATCH),
        "positional_embedding": (256, WIDTH),
        "proj": (D_MODEL, D_MODEL),
        "attn_pool.query": (n_queries, D_MODEL),
        "attn_pool.pos_embed": (n_queries, D_MODEL),
        "attn_pool.kv_proj.weight": (D_MODEL, WIDTH),
        "attn_pool.attn.in_proj_weight": (3 * D_MODEL, D_MODEL),
        "attn_pool.attn.in_proj_bias": (3 * D_MODEL,),
    }
    return shapes | {f"transformer.visual.{name}": shape for name, shape in visual.items()}


def write_checkpoint(folder, *, seed=0, n_queries=16, chat=True):
    """Returns the weights. The published model has 256 queries, which its config does not mention."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape in _shapes(n_queries).items():
        values = torch.randn(shape, generator=generator)
        weights[name] = values * values[0].numel() ** -0.5 if len(shape) > 1 else 0.2 * values + ("weight" in name)
    weights["transformer.wte.weight"] *= 16  # or replies repeat one token
    weights["lm_head.weight"][len(PIECES) :] = 0
    folder.mkdir(parents=True, exist_ok=True)
    shard_of = {name: f"pytorch_model-0000{1 + index % 3}-of-00003.bin" for index, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        torch.save({name: weights[name] for name in weights if shard_of[name] == shard}, folder / shard)
    visual = {"heads": VISUAL_HEADS, "image_size": SIZE, "image_start_id": IMG, "layers": VISUAL_LAYERS}
    visual |= {"mlp_ratio": 4.9231, "output_dim": D_MODEL, "patch_size": PATCH, "width": WIDTH}
    config = {
        "model_type": "qwen",
        "architectures": ["QWenLMHeadModel"],
        "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
        "hidden_size": D_MODEL,
        "intermediate_size": 2 * MLP,
        "num_attention_heads": HEADS,
        "num_hidden_layers": LAYERS,
        "kv_channels": D_MODEL // HEADS,
        "layer_norm_epsilon": 1e-6,
        "rotary_emb_base": 10000,
        "seq_length": 2048,
        "torch_dtype": "bfloat16",
        "vocab_size": VOCAB,
        "visual": visual | ({} if n_queries == 256 else {"n_queries": n_queries}),
    }
    documents = {
        "config.json": config,
        "generation_config.json": {"chat_format": "chatml" if chat else "raw", "do_sample": True, "top_p": 0.3},
        "pytorch_model.bin.index.json": {"metadata": {}, "weight_map": shard_of},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    (folder / "configuration_qwen.py").write_text("raise RuntimeError('the checkpoint ran its own code')")
    ranks = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES))
    (folder / "qwen.tiktoken").write_text("".join(ranks))
    return weights


def _attention(q, k, v, causal=False):
    scores = q @ k.T / q.shape[1] ** 0.5
    return (scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf) if causal else scores).softmax(1) @ v


def _stretch(table, side):
    old = int(len(table) ** 0.5)
    grid = F.interpolate(table.T.reshape(1, -1, old, old), (side, side), mode="bicubic", align_corners=False)
    return grid.reshape(-1, side * side).T


def image_tokens(weights, image):
    w = {name.removeprefix("transformer.visual."): value for name, value in weights.items()}

    def norm(x, name):
        return F.layer_norm(x, x.shape[1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-6)

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    pixels = np.asarray(image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC)) / 255
    pixels = (pixels - (0.48145466, 0.4578275, 0.40821073)) / (0.26862954, 0.26130258, 0.27577711)
    pixels, side = torch.tensor(pixels).float().permute(2, 0, 1), SIZE // PATCH
    starts = range(0, SIZE, PATCH)
    patches = torch.stack([pixels[:, y : y + PATCH, x : x + PATCH].flatten() for y in starts for x in starts])
    x = norm(patches @ w["conv1.weight"].flatten(1).T + _stretch(w["positional_embedding"], side), "ln_pre")
    for i in range(VISUAL_LAYERS):
        at = f"transformer.resblocks.{i}"
        heads = linear(norm(x, f"{at}.ln_1"), f"{at}.attn.in_proj").chunk(VISUAL_HEADS, 1)
        x = x + linear(torch.cat([_attention(*head.chunk(3, 1)) for head in heads], 1), f"{at}.attn.out_proj")
        x = x + linear(F.gelu(linear(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")), f"{at}.mlp.c_proj")
    x = norm(x @ w["attn_pool.kv_proj.weight"].T, "attn_pool.ln_kv")
    pool = torch.nn.MultiheadAttention(D_MODEL, D_MODEL // 128)
    pool.load_state_dict({name: w[f"attn_pool.attn.{name}"] for name in pool.state_dict()})
    table = w["attn_pool.pos_embed"]
    pooled, _ = pool(norm(w["attn_pool.query"], "attn_pool.ln_q") + table, x + _stretch(table, side), x)
    return norm(pooled, "ln_post") @ w["proj"]


def logits(weights, ids, image):
    def norm(x, name):
        return x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def project(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):
        angles = torch.arange(len(x))[:, None] * 10000.0 ** (-torch.arange(0, x.shape[1], 2) / x.shape[1])
        a, b = x.chunk(2, 1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], 1)

    x = weights["transformer.wte.weight"][ids]
    x[ids.index(IMG) + 1 : ids.index(IMG + 1)] = image_tokens(weights, image)
    for i in range(LAYERS):
        at = f"transformer.h.{i}"
        qkv = project(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn") + weights[f"{at}.attn.c_attn.bias"]
        heads = zip(*(part.chunk(HEADS, 1) for part in qkv.chunk(3, 1)), strict=True)
        z = torch.cat([_attention(rotate(q), rotate(k), v, causal=True) for q, k, v in heads], 1)
        x = x + project(z, f"{at}.attn.c_proj")
        y = norm(x, f"{at}.ln_2")
        x = x + project(project(y, f"{at}.mlp.w1") * F.silu(project(y, f"{at}.mlp.w2")), f"{at}.mlp.c_proj")
    return project(norm(x, "transformer.ln_f"), "lm_head")
