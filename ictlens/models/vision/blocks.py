"""The tree of hook points under `vision.`, with the decoder's names."""

from torch import nn

from ictlens.models.parts import Parts
from ictlens.models.points import Tap
from ictlens.models.run import Run
from ictlens.models.taps import on_input, on_output, on_residual
from ictlens.models.vision.points import VisionPoint, Watch
from ictlens.models.vision.taps import PatternTaps, around_scaled, on_argument, on_block_output, on_fused
from ictlens.models.vision.tower import Place, Tower


def _point(watch: Watch, tap: Tap) -> VisionPoint:
    return VisionPoint(watch, watch.by_view(tap))


class Attention(nn.Module):
    """`hook_q` and `hook_k` come before any norm or rotary embedding."""

    def __init__(self, watch: Watch, attention: Place) -> None:
        super().__init__()
        output, first = attention.part("attention output"), attention.part("queries")
        d_head = output().in_features // attention().num_heads
        taps = {
            "q_proj": lambda index: on_output(attention / f"{'qkv'[index]}_proj", d_head),
            "qkv": lambda index: on_fused(first, index, d_head),
            "attend": lambda index: on_argument(first, index),
        }[first.path[-1]]
        self.hook_q, self.hook_k, self.hook_v = (_point(watch, taps(index)) for index in range(3))
        patterns = PatternTaps(watch, attention)
        self.hook_attn_scores = VisionPoint(watch, patterns.on("attn_scores"))
        self.hook_pattern = VisionPoint(watch, patterns.on("pattern"))
        self.hook_z = _point(watch, on_input(output, d_head))


class MLP(nn.Module):
    def __init__(self, watch: Watch, block: Place) -> None:
        super().__init__()
        self.hook_pre = _point(watch, on_output(block.part("MLP input")))
        if block.has("mlp.up_proj"):
            self.hook_pre_linear = _point(watch, on_output(block / "mlp.up_proj"))
        self.hook_post = _point(watch, on_input(block.part("MLP output")))


class Block(nn.Module):
    """One layer of the tower. `hook_attn_out` and `hook_mlp_out` are what is added to the residual stream."""

    def __init__(self, watch: Watch, block: Place) -> None:
        super().__init__()
        attention, mlp = block.part("attention"), block / "mlp"
        attn_out, mid = on_output(attention), on_residual(block.part("second norm"))
        mlp_out, post = on_output(mlp), on_block_output(block)
        if block.has("lambda_1"):
            attn_out, mid = around_scaled(attention, block / "lambda_1", mid)
            mlp_out, post = around_scaled(block / "dropout", block / "lambda_2", post)
        self.hook_resid_pre = _point(watch, on_argument(block))
        self.attn = Attention(watch, attention)
        self.hook_attn_out = _point(watch, attn_out)
        self.hook_resid_mid = _point(watch, mid)
        self.mlp = MLP(watch, block)
        self.hook_mlp_out = _point(watch, mlp_out)
        self.hook_resid_post = _point(watch, post)


class Projector(nn.Module):
    """What turns patches into features of the language model's width: a projector, a merger or a resampler."""

    def __init__(self, watch: Watch, place: Place) -> None:
        super().__init__()
        self.hook_in = _point(watch, on_argument(place))
        if resamples := place.has("attn.attend"):
            self.attn = Attention(watch, place / "attn")
        # Qwen-VL's tower ends with a norm and a matrix of its own after the resampler.
        self.hook_out = _point(watch, on_output(watch.tower.place if resamples else place))


class Vision(nn.Module):
    """Raises `LookupError` or `AttributeError` for a tower whose parts are not found."""

    def __init__(self, run: Run, parts: Parts) -> None:
        super().__init__()
        self.tower = tower = Tower.of(parts.core)
        watch = Watch(run, tower, parts.decoder)
        self.hook_embed = _point(watch, on_argument(tower.blocks[0], prepend=True))
        self.blocks = nn.ModuleList(Block(watch, block) for block in tower.blocks)
        if tower.place.has("deepstack_merger_list"):
            mergers = tower.place / "deepstack_merger_list"
            self.deepstack = nn.ModuleList(Projector(watch, mergers / at) for at in range(len(mergers())))
        self.projector = Projector(watch, tower.projector)
