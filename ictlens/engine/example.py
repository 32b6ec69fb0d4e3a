"""One prompt about one photo, as a method sees it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image

from ictlens.core.answers import Task
from ictlens.engine.rules import SidePass
from ictlens.engine.scene import Scene
from ictlens.models.hooked import HookedLVLM
from ictlens.models.inputs import PER_TOKEN, Inputs


@dataclass(frozen=True, eq=False)
class Example:
    """What a method gets in order to build its hooks, its crop or its check for one input."""

    scene: Scene
    prompt: str
    """With the instruction that follows a yes/no question."""
    task: Task

    @property
    def model(self) -> HookedLVLM:
        """The model, with no hooks on it. Runs of `inputs` do not encode the photo again."""
        return self.scene.path.model

    @property
    def image(self) -> Image.Image:
        """The upright photo."""
        return self.scene.image

    @property
    def yes_no(self) -> bool:
        """Whether the benchmark asks for a yes or no."""
        return self.task.yes_no

    @cached_property
    def inputs(self) -> Inputs:
        """The prompt and photo, for any run of the model."""
        return self._after(self.scene.inputs)

    def side(self, side: SidePass) -> Inputs:
        """The prompt with the photo as a side pass shows it."""
        if side.show == "nothing":
            return self.model.prepare(self.prompt)
        return self._after(
            self.scene.shown(SidePass.crop(side.box(self)) if callable(side.box) else side.on(self.task))
        )

    def _after(self, prefix: Inputs) -> Inputs:
        suffix = prefix["input_ids"].new_tensor([self.scene.path.suffix(self.prompt)])
        more = dict.fromkeys(PER_TOKEN, 0 * suffix) | {"input_ids": suffix, "attention_mask": 0 * suffix + 1}
        whole = prefix.changed({name: torch.cat([prefix[name], more[name]], 1) for name in more if name in prefix})
        whole.reply_lengths = [0]
        return self.model.prepare(whole)
