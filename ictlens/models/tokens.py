"""The token methods of `HookedLVLM`."""

from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike
from ictlens.models.geometry import token_boxes
from ictlens.models.inputs import Inputs, Prompter, Prompts, Replies
from ictlens.models.parts import Parts
from ictlens.models.positions import Positions
from ictlens.models.run import Run


class Tokens:
    """Between prompts, images and token ids."""

    parts: Parts
    prompter: Prompter
    run: Run

    def prepare(self, prompts: Prompts, *, image: ImageLike = None, reply: Replies | None = None) -> Inputs:
        """The Hugging Face model's inputs, on its device. Lists of prompts are padded on the left.

        `image` is one image for all prompts, or a list with an entry per prompt. An entry, or the `image`
        of a single prompt, may be a list of several images, or None. `reply` is a text, or one for each prompt,
        that follows as if the model had said it.
        """
        return self.prompter(prompts, image, reply).placed(self.parts.device, self.parts.dtype)

    def positions(self, prompts: Prompts, *, image: ImageLike = None) -> Positions:
        """Masks of a run's `image`, `question`, `last` and `reply` tokens, each [batch, pos]."""
        if isinstance(prompts, Tensor):  # token ids need no pixels for this
            return Positions(self.run.rows(self.prompter.masked(torch.atleast_2d(prompts))))
        return Positions(self.run.rows(self.prepare(prompts, image=image)))

    @property
    def tokenizer(self) -> Any:
        return self.prompter.tokenizer

    def to_tokens(
        self, prompts: Prompts, *, image: ImageLike = None, prepend_bos: bool = True
    ) -> Int[Tensor, "batch pos"]:
        """The ids that a run of these prompts sees, chat template and image tokens included."""
        if not prepend_bos:
            raise InputError("the chat template decides how a prompt starts; for bare text, use model.tokenizer")
        return self.prepare(prompts, image=image)["input_ids"]

    def to_str_tokens(self, prompts: Prompts, *, image: ImageLike = None) -> Any:
        """One string per position: a list for one prompt or row of ids, and a list of lists for several."""
        ids = torch.atleast_2d(prompts) if isinstance(prompts, Tensor) else self.to_tokens(prompts, image=image)
        rows = [self.tokenizer.batch_decode([[token] for token in row]) for row in ids.tolist()]
        return rows[0] if len(rows) == 1 and not isinstance(prompts, list | tuple) else rows

    def to_string(self, tokens: Int[Tensor, "*batch pos"] | list[int] | int) -> Any:
        """The text of some ids: a string, or one per row."""
        ids = torch.as_tensor(tokens)
        return self.tokenizer.batch_decode(ids) if ids.ndim == 2 else self.tokenizer.decode(ids.reshape(-1))

    def to_single_token(self, text: str) -> int:
        """The id of a text that is one token."""
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        if len(ids) != 1:
            raise InputError(f"{text!r} is not one token but {self.tokenizer.convert_ids_to_tokens(ids)}")
        return int(ids[0])

    def get_token_position(
        self, token: str | int, prompt: Prompts, *, image: ImageLike = None, mode: Literal["first", "last"] = "first"
    ) -> int:
        """Where a single token first or last stands in a run of one prompt."""
        wanted = self.to_single_token(token) if isinstance(token, str) else token
        positions = (self.to_tokens(prompt, image=image)[0] == wanted).nonzero()[:, 0].tolist()
        if not positions:
            raise InputError(f"the token {token!r} is not in the prompt")
        return positions[-1 if mode == "last" else 0]

    def image_token_mask(self, prompts: Prompts, *, image: ImageLike = None) -> Tensor:
        """[batch, pos], True at image tokens."""
        return self.positions(prompts, image=image).image

    def image_token_boxes(self, image: ImageLike) -> Float[Tensor, "image_token 4"]:
        """Each image token's x0, y0, x1, y1 in pixels of the upright image; NaN if it shows none of it."""
        return token_boxes(self.prompter, self.parts.core, image)
