"""The token methods of `HookedLVLM`."""

from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike, open_image
from ictlens.models.geometry import boxes_for
from ictlens.models.inputs import Inputs, Prompter, Prompts, Replies, Systems
from ictlens.models.messages import is_batch
from ictlens.models.parts import Parts
from ictlens.models.positions import Positions
from ictlens.models.run import Run
from ictlens.models.videos import VideoLike


class Tokens:
    """Between prompts, images and token ids."""

    parts: Parts
    prompter: Prompter
    run: Run

    def prepare(
        self,
        prompts: Prompts,
        *,
        image: ImageLike = None,
        video: VideoLike = None,
        system: Systems | None = None,
        reply: Replies | None = None,
    ) -> Inputs:
        """The Hugging Face model's inputs, on its device. Lists of prompts are padded on the left.

        A prompt is a text, or a list of messages in transformers' chat format. `image` is one image for all prompts,
        or a list with an entry per prompt. An entry, or the `image` of a single prompt, may be a list of several
        images, or None. `video` and `system` go to the prompts in the same way. `reply` is a text, or one for each
        prompt, that follows as if the model had said it; so does a last message of the assistant's.
        """
        inputs = self.prompter(prompts, image, reply, video=video, system=system)
        return inputs.placed(self.parts.device, self.parts.dtype)

    def positions(self, prompts: Prompts, *, image: ImageLike = None, **more: Any) -> Positions:
        """Masks of a run's `image`, `question`, `last` and `reply` tokens, each [batch, pos]. `more` is `prepare`'s."""
        if isinstance(prompts, Tensor) and image is None and not more:  # token ids need no pixels for this
            return Positions(self.run.rows(self.prompter.masked(torch.atleast_2d(prompts))))
        return Positions(self.run.rows(self.prepare(prompts, image=image, **more)))

    @property
    def tokenizer(self) -> Any:
        return self.prompter.tokenizer

    def to_tokens(
        self, prompts: Prompts, *, image: ImageLike = None, prepend_bos: bool = True, **more: Any
    ) -> Int[Tensor, "batch pos"]:
        """The ids that a run of these prompts sees, chat template and image tokens included. `more` is `prepare`'s."""
        if not prepend_bos:
            raise InputError("the chat template decides how a prompt starts; for bare text, use model.tokenizer")
        return self.prepare(prompts, image=image, **more)["input_ids"]

    def to_str_tokens(self, prompts: Prompts, *, image: ImageLike = None, **more: Any) -> Any:
        """One string per position: a list for one prompt or row of ids, and a list of lists for several."""
        ids = torch.atleast_2d(prompts) if isinstance(prompts, Tensor) else self.to_tokens(prompts, image=image, **more)
        rows = [self.tokenizer.batch_decode([[token] for token in row]) for row in ids.tolist()]
        return rows[0] if len(rows) == 1 and not is_batch(prompts) else rows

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

    def image_token_mask(self, prompts: Prompts, *, image: ImageLike = None, **more: Any) -> Tensor:
        """[batch, pos], True at image tokens."""
        return self.positions(prompts, image=image, **more).image

    def image_token_boxes(self, image: ImageLike) -> Float[Tensor, "image_token 4"]:
        """Each image token's x0, y0, x1, y1 in pixels of the upright image; NaN if it shows none of it."""
        return boxes_for(self.prompter, self.parts.core, open_image(image).size)
