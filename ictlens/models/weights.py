"""The weights of `HookedLVLM`, under TransformerLens's names and in its axis order."""

from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ictlens.models.parts import bias, matrix
from ictlens.models.tokens import Tokens


class Weights(Tokens):
    """Weights by TransformerLens's names. `W_O` and the like copy all layers; `blocks[i].attn.W_O` copies none."""

    blocks: Any
    ln_final: Any

    def _stacked(self, name: str) -> Tensor:
        return torch.stack([attrgetter(name)(block).to(self.parts.device) for block in self.blocks])

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        """What each token adds to the residual stream."""
        embed = self.parts.full.get_input_embeddings()
        return embed.forward(torch.arange(embed.num_embeddings, device=self.parts.device))

    @property
    def W_Q(self) -> Float[Tensor, "layer head d_model d_head"]:
        return self._stacked("attn.W_Q")

    @property
    def W_K(self) -> Float[Tensor, "layer head d_model d_head"]:
        return self._stacked("attn.W_K")

    @property
    def W_V(self) -> Float[Tensor, "layer head d_model d_head"]:
        return self._stacked("attn.W_V")

    @property
    def W_O(self) -> Float[Tensor, "layer head d_head d_model"]:
        return self._stacked("attn.W_O")

    @property
    def W_gate(self) -> Float[Tensor, "layer d_model d_mlp"]:
        return self._stacked("mlp.W_gate")

    @property
    def W_in(self) -> Float[Tensor, "layer d_model d_mlp"]:
        return self._stacked("mlp.W_in")

    @property
    def W_out(self) -> Float[Tensor, "layer d_mlp d_model"]:
        return self._stacked("mlp.W_out")

    @property
    def unembed(self) -> nn.Module:
        """The module that projects onto the vocabulary."""
        return self.parts.full.get_output_embeddings()

    @property
    def W_U(self) -> Float[Tensor, "d_model d_vocab"]:
        """The vocabulary projection, which applies to `ln_final(resid)`: no gain is folded into it."""
        return matrix(self.unembed, self.parts.dtype)

    @property
    def b_U(self) -> Float[Tensor, "d_vocab"]:
        return bias(self.unembed, self.parts.dtype)

    def tokens_to_residual_directions(self, tokens: str | int | Tensor) -> Float[Tensor, "*token d_model"]:
        """The directions that raise these tokens' logits, final gain included, so `logit_attrs` adds up."""
        ids = torch.as_tensor(self.to_single_token(tokens) if isinstance(tokens, str) else tokens)
        w_u = self.W_U
        ids = ids.to(w_u.device)
        return w_u.T[ids.squeeze() if ids.numel() == 1 else ids] * self.ln_final.weight.to(w_u)

    @property
    def original_model(self) -> Any:
        """TransformerLens's name for the wrapped model; its cache finds image tokens through this."""
        return self.parts.full
