"""The tree of hook points and weights that TransformerLens's names and tools expect."""

from functools import partial

from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from ictlens.models.attention import in_attention, on_rotated_keys
from ictlens.models.head_inputs import on_head_inputs
from ictlens.models.parts import Parts, bias, gain, matrix
from ictlens.models.points import LivePoint
from ictlens.models.run import Run
from ictlens.models.taps import Find, NormTaps, on_head_results, on_input, on_output, on_residual


def _finder(parts: Parts, path: str) -> Find:
    return partial(parts.decoder.get_submodule, path)


class Norm(nn.Module):
    """An RMS norm. Calling it applies the model's own, gain included."""

    uses_rms_norm = True

    def __init__(self, run: Run, parts: Parts, path: str) -> None:
        super().__init__()
        self._parts, self._norm = parts, _finder(parts, path)
        taps = NormTaps(self._norm)
        self.hook_scale = LivePoint(run, taps.on("scale"))
        self.hook_normalized = LivePoint(run, taps.on("normalized"))

    @property
    def weight(self) -> Float[Tensor, "d_model"]:
        return gain(self._norm(), self._parts.dtype)

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self._norm().forward(x)


class FinalNorm(Norm):
    def __init__(self, run: Run, parts: Parts) -> None:
        super().__init__(run, parts, "norm")
        self.hook_in = LivePoint(run, on_input(self._norm))


class Attention(nn.Module):
    def __init__(self, run: Run, parts: Parts, path: str) -> None:
        super().__init__()
        attention = _finder(parts, path)
        self._parts, self._o_proj = parts, _finder(parts, f"{path}.o_proj")
        self._attention = attention
        self._d_head = d_head = attention().head_dim
        self.hook_q = LivePoint(run, on_output(_finder(parts, f"{path}.q_proj"), d_head))
        self.hook_k = LivePoint(run, on_output(_finder(parts, f"{path}.k_proj"), d_head))
        self.hook_v = LivePoint(run, on_output(_finder(parts, f"{path}.v_proj"), d_head))
        self.hook_rot_q = LivePoint(run, in_attention(attention, run, "rot_q"))
        self.hook_rot_k = LivePoint(run, on_rotated_keys(attention))
        self.hook_attn_scores = LivePoint(run, in_attention(attention, run, "attn_scores"), pos_dim=2)
        self.hook_pattern = LivePoint(run, in_attention(attention, run, "pattern"), pos_dim=2)
        self.hook_z = LivePoint(run, on_input(self._o_proj, d_head))
        self.hook_result = LivePoint(run, on_head_results(self._o_proj, lambda: self.W_O))

    def _reading(self, name: str) -> Float[Tensor, "head d_model d_head"]:
        """Keys and values that several heads share are repeated for each."""
        weights = matrix(getattr(self._attention(), name), self._parts.dtype)
        heads = rearrange(weights, "d_model (head d_head) -> head d_model d_head", d_head=self._d_head)
        sharing = self._parts.decoder.config.num_attention_heads // len(heads)
        return heads if sharing == 1 else heads.repeat_interleave(sharing, 0)

    @property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        return self._reading("q_proj")

    @property
    def W_K(self) -> Float[Tensor, "head d_model d_head"]:
        return self._reading("k_proj")

    @property
    def W_V(self) -> Float[Tensor, "head d_model d_head"]:
        return self._reading("v_proj")

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        weights = matrix(self._o_proj(), self._parts.dtype)
        return rearrange(weights, "(head d_head) d_model -> head d_head d_model", d_head=self._d_head)

    @property
    def b_O(self) -> Float[Tensor, "d_model"]:
        return bias(self._o_proj(), self._parts.dtype)


class MLP(nn.Module):
    def __init__(self, run: Run, parts: Parts, path: str) -> None:
        super().__init__()
        self._parts, self._down_proj = parts, _finder(parts, f"{path}.down_proj")
        self._mlp = _finder(parts, path)
        self.hook_pre = LivePoint(run, on_output(_finder(parts, f"{path}.gate_proj")))
        self.hook_pre_linear = LivePoint(run, on_output(_finder(parts, f"{path}.up_proj")))
        self.hook_post = LivePoint(run, on_input(self._down_proj))

    @property
    def W_gate(self) -> Float[Tensor, "d_model d_mlp"]:
        return matrix(self._mlp().gate_proj, self._parts.dtype)

    @property
    def W_in(self) -> Float[Tensor, "d_model d_mlp"]:
        return matrix(self._mlp().up_proj, self._parts.dtype)

    @property
    def W_out(self) -> Float[Tensor, "d_mlp d_model"]:
        return matrix(self._down_proj(), self._parts.dtype)


class Block(nn.Module):
    """One decoder layer. `hook_attn_out` and `hook_mlp_out` are what is added to the residual stream."""

    hook_out_is_single_residual_stream = True  # TransformerLens's logit lens asks

    def __init__(self, run: Run, parts: Parts, layer: int) -> None:
        super().__init__()
        path = f"layers.{layer}"
        ln2, attn_out, mlp_out = "post_attention_layernorm", "self_attn", "mlp"
        if hasattr(parts.decoder.layers[layer], "pre_feedforward_layernorm"):  # Gemma norms outputs too
            ln2, attn_out, mlp_out = "pre_feedforward_layernorm", ln2, "post_feedforward_layernorm"
            self.ln1_post = Norm(run, parts, f"{path}.{attn_out}")
            self.ln2_post = Norm(run, parts, f"{path}.{mlp_out}")
        self.hook_resid_pre = LivePoint(run, on_input(_finder(parts, path)))
        ln1, d_head = _finder(parts, f"{path}.input_layernorm"), parts.decoder.layers[layer].self_attn.head_dim
        self.hook_q_input, self.hook_k_input, self.hook_v_input = (
            LivePoint(run, on_head_inputs(ln1, _finder(parts, f"{path}.self_attn.{kind}_proj"), d_head))
            for kind in "qkv"
        )
        self.ln1 = Norm(run, parts, f"{path}.input_layernorm")
        self.attn = Attention(run, parts, f"{path}.self_attn")
        self.hook_attn_out = LivePoint(run, on_output(_finder(parts, f"{path}.{attn_out}")))
        self.hook_resid_mid = LivePoint(run, on_residual(_finder(parts, f"{path}.{ln2}")))
        self.ln2 = Norm(run, parts, f"{path}.{ln2}")
        self.mlp = MLP(run, parts, f"{path}.mlp")
        self.hook_mlp_out = LivePoint(run, on_output(_finder(parts, f"{path}.{mlp_out}")))
        self.hook_resid_post = LivePoint(run, on_output(_finder(parts, path)))
