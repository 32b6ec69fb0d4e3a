"""Qwen-VL's ViT and resampler. Parameters keep the names that the checkpoint gives them."""

import math
from collections import OrderedDict
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

_EPS = 1e-6
_STORED_POSITIONS = 256
_RESAMPLER_D_HEAD = 128


def _resized(table: Float[Tensor, "stored width"], count: int) -> Float[Tensor, "count width"]:
    """A square grid of position vectors, interpolated to another square."""
    grid = rearrange(table.float(), "(h w) c -> 1 c h w", h=math.isqrt(len(table)))
    grid = functional.interpolate(grid, size=math.isqrt(count), mode="bicubic", align_corners=False)
    return rearrange(grid, "1 c h w -> (h w) c").to(table.dtype)


class _Attend(nn.Module):
    """Attention from three [batch, pos, head, d_head] tensors. It is a module so that hooks can reach them."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Float[Tensor, "batch pos width"]:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class _SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads, self.attend = heads, _Attend()
        self.in_proj, self.out_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Float[Tensor, "batch pos width"]) -> Float[Tensor, "batch pos width"]:
        # Query, key and value alternate within each head.
        qkv = rearrange(self.in_proj(x), "b p (head part d) -> part b p head d", head=self.num_heads, part=3)
        return self.out_proj(self.attend(*qkv))


class VisualBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, hidden = config.width, int(config.width * config.mlp_ratio)
        self.ln_1, self.ln_2 = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        self.attn = _SelfAttention(width, config.heads)
        self.mlp = nn.Sequential(
            OrderedDict(c_fc=nn.Linear(width, hidden), gelu=nn.GELU(), c_proj=nn.Linear(hidden, width))
        )

    def forward(self, x: Float[Tensor, "batch pos width"]) -> Float[Tensor, "batch pos width"]:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class _CrossAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_heads, self.attend = max(1, width // _RESAMPLER_D_HEAD), _Attend()
        self.in_proj_weight = nn.Parameter(torch.zeros(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, *qkv: Float[Tensor, "batch _ width"]) -> Float[Tensor, "batch query width"]:
        parts = zip(qkv, self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        heads = (functional.linear(*part).unflatten(-1, (self.num_heads, -1)) for part in parts)
        return self.out_proj(self.attend(*heads))


class Resampler(nn.Module):
    """A fixed number of learned queries, each reading all patches."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.output_dim
        self.query = nn.Parameter(torch.zeros(config.n_queries, width))
        self.pos_embed = nn.Parameter(torch.zeros(config.n_queries, width), requires_grad=False)
        self.kv_proj = nn.Identity() if config.width == width else nn.Linear(config.width, width, bias=False)
        self.ln_q, self.ln_kv = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        self.attn = _CrossAttention(width)

    def forward(self, patches: Float[Tensor, "batch patch width"]) -> Float[Tensor, "batch query d_model"]:
        x = self.ln_kv(self.kv_proj(patches))
        queries = (self.ln_q(self.query) + self.pos_embed).expand(len(x), -1, -1)
        return self.attn(queries, x + _resized(self.pos_embed, x.shape[1]), x)


class Visual(nn.Module):
    """From pixels to image tokens."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, config.width, config.patch_size, stride=config.patch_size, bias=False)
        self.positional_embedding = nn.Parameter(torch.zeros(_STORED_POSITIONS, config.width))
        self.ln_pre = nn.LayerNorm(config.width, _EPS)
        self.transformer = nn.Sequential(
            OrderedDict(resblocks=nn.Sequential(*(VisualBlock(config) for _ in range(config.layers))))
        )
        self.attn_pool = Resampler(config)
        self.ln_post = nn.LayerNorm(config.output_dim, _EPS)
        self.proj = nn.Parameter(torch.zeros(config.output_dim, config.output_dim))

    def forward(self, pixels: Float[Tensor, "image 3 h w"]) -> Float[Tensor, "image query d_model"]:
        x = rearrange(self.conv1(pixels.to(self.proj.dtype)), "image c h w -> image (h w) c")
        x = self.ln_pre(x + _resized(self.positional_embedding, x.shape[1]))
        return self.ln_post(self.attn_pool(self.transformer(x))) @ self.proj
