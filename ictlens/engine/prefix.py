"""Prefix sharing: an image is encoded and prefilled once, for all its prompts and shifts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from ictlens.core.errors import InputError
from ictlens.core.files import digest
from ictlens.core.heads import Site, hook_name
from ictlens.core.interventions import Intervention
from ictlens.core.provenance import Provenance
from ictlens.core.shift import Shift
from ictlens.engine.machine import Machine
from ictlens.engine.reading import Asked, Suffix, passes, read
from ictlens.engine.shelf import Shelf, Shelved
from ictlens.engine.tree import Branch, TokenTree
from ictlens.engine.vocabulary import Vocabulary
from ictlens.models.budget import Budget
from ictlens.models.families import ADDING_A_FAMILY
from ictlens.models.hooked import HookedLVLM
from ictlens.models.inputs import PER_TOKEN, Inputs, Prompter
from ictlens.models.processing import TOKENIZING

__all__ = ["Prefix", "PrefixPath", "Suffix"]


class PrefixPath:
    """Splits prompts about one image into the prefix that they share and a suffix each."""

    def __init__(self, model: HookedLVLM, prompter: Prompter, shelf: Shelf | None = None) -> None:
        self.model, self.prompter, self.host = model, prompter, model.host(prompter)
        self.require_no_hooks()
        self.shelf = shelf or Shelf(model)
        self._others: dict[str, PrefixPath] = {}
        self._shifts: dict[Intervention, Intervention | None] = {}
        self._by_digest: dict[str, Intervention] = {}
        self._suffixes: dict[tuple[str, str], Suffix] = {}

    def require_no_hooks(self) -> None:
        """Refuse a model with hooks on it, which would change what counts as plain."""
        if attached := list(self.model.list_hooks(dir="fwd")):
            raise InputError(
                f"the model has a hook on {attached[0]}, which would change the plain model's answers too; call "
                f"model.reset_hooks(), and to score hooks pass Method(name, fwd_hooks) as a method"
            )

    def preparing(self, **switches: Any) -> PrefixPath:
        """A path that shares this one's model and memory, and prepares images otherwise, as with `tiling=True`."""
        if (key := repr(switches)) not in self._others:
            self._others[key] = PrefixPath(self.model, replace(self.prompter, **switches), self.shelf)
        return self._others[key]

    @property
    def machine(self) -> Machine:
        return self.shelf.machine

    @property
    def budget(self) -> Budget:
        """The limits on batches and caches, from the memory that was free at first use."""
        return self.shelf.budget

    @property
    def tokens_per_pass(self) -> int:
        """The most tokens that one photo may put into a pass."""
        return self.budget.tokens_per_photo

    @property
    def vocabulary(self) -> Vocabulary:
        return self.machine.vocabulary

    @cached_property
    def provenance(self) -> Provenance:
        """The model and preprocessing, with all else that stored answers and activations depend on."""
        template = digest(self.prompter.chat("", 1), sorted(self.vocabulary.ends, key=str))[:16]
        return replace(self.host.provenance, exact={**self.model.identity.exact(), "chat template": template})

    @cached_property
    def _image_end(self) -> str:
        """How the processor ends an image's placeholder, from its last image token on."""
        prompter = self.prompter
        placeholder = prompter.processor.image_token
        ids = prompter.process([placeholder], [[Image.new("RGB", (64, 64))]])["input_ids"][0].tolist()
        return prompter.tokenizer.decode(ids[self._split(ids) - 1 :])

    def _split(self, ids: list[int]) -> int:
        return len(ids) - ids[::-1].index(self.prompter.image_token)

    def suffix(self, prompt: str, reply: str = "") -> Suffix:
        """A prompt's suffix, optionally followed by the start of a reply. It is the same for every image."""
        if (prompt, reply) not in self._suffixes:
            prompter = self.prompter
            text = prompter.chat(prompt, 1, reply).replace(prompter.processor.image_token, self._image_end)
            with TOKENIZING:
                ids = prompter.tokenizer(text, **prompter.text_options(text), verbose=False)["input_ids"]
            prompter.check_length(len(ids))
            self._suffixes[prompt, reply] = tuple(ids[self._split(ids) :])
        return self._suffixes[prompt, reply]

    def accept(self, shift: Intervention | None) -> None:
        """Let an intervention refuse this model, if it was made for another."""
        if check := getattr(shift, "check", None):
            check(self.host)

    def canonical(self, shift: Intervention | None) -> Intervention | None:
        """One checked object for equal shifts and None for a zero one, so that they agree exactly."""
        if shift is not None and shift not in self._shifts:
            self.accept(shift)
            self._shifts[shift] = shift
            if isinstance(shift, Shift):
                self._shifts[shift] = self._by_digest.setdefault(shift.digest, shift) if shift.layers else None
        return None if shift is None else self._shifts[shift]

    def margin(self, hidden: Float[Tensor, "row d_model"]) -> Float[Tensor, "row"]:
        """log P(yes) - log P(no) after these final hidden states, on the CPU."""
        rows = hidden.split(self.budget.rows)
        return torch.cat([self.vocabulary.margin(self.machine.logits(each)) for each in rows]).cpu()

    def within_memory[T](self, work: Callable[[], T]) -> T:
        """`work()`, with batches and caches half as large from then on each time that memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                exhausted = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
                if not exhausted or self.budget.tokens == 1:
                    raise
            self.shelf.shrink()

    def prepare(self, image: Image.Image | list[Image.Image]) -> Inputs:
        """The model's inputs up to an image's last token, on the CPU."""
        inputs = self.prompter("?", image)
        ids = inputs["input_ids"][0].tolist()
        split = self._split(ids)
        if tuple(ids[split:]) != self.suffix("?") or self.suffix("?") == self.suffix("Why not?"):
            raise InputError(f"this chat template does not put the image before the text; {ADDING_A_FAMILY}")
        return Inputs({name: value[:, :split] if name in PER_TOKEN else value for name, value in inputs.items()})

    def encode(self, inputs: Inputs) -> Prefix:
        """The prefix for what `prepare` returned, perhaps with its pixels changed. Nothing runs until it is asked."""
        return Prefix(self, inputs)


class Prefix(Shelved):
    """One image, ready to be continued. `engine.reading` asks many at once."""

    def __init__(self, path: PrefixPath, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.path = path

    def passes(
        self, suffixes: Sequence[Suffix], shifts: Sequence[Intervention | None]
    ) -> Iterator[tuple[TokenTree, dict[tuple[int, int], Branch]]]:
        """Every pairing of shift and suffix, by their indices, in groups that one pass of a tree can take.

        Finish with a group before taking the next.
        """
        for tree, group in passes([Asked(self, suffixes, shifts)]):
            yield tree, {(which, index): branch for (_, which, index), (branch,) in group.items()}

    def read(self, suffixes: Sequence[Suffix], site: Site = "z") -> Float[Tensor, "suffix layer ..."]:
        """Every layer's activation at each suffix's last token, on the CPU. No logits are computed."""
        return self.read_with_hidden(suffixes, site)[0]

    def read_with_hidden(
        self, suffixes: Sequence[Suffix], site: Site = "z"
    ) -> tuple[Float[Tensor, "suffix layer ..."], Float[Tensor, "suffix d_model"]]:
        """What `read` returns, and the final hidden state at each suffix's last token."""
        kept, hidden = self.read_points(suffixes, [hook_name(site, layer) for layer in range(self.path.host.shape[0])])
        return torch.stack(kept, dim=1), hidden

    def read_points(
        self, suffixes: Sequence[Suffix], names: Sequence[str]
    ) -> tuple[list[Float[Tensor, "suffix ..."]], Float[Tensor, "suffix d_model"]]:
        """These hook points' activations at each suffix's last token, on the CPU; and the final hidden states."""
        (found,) = read([(self, suffixes)], keep=names, margins=False)
        return found.kept, found.hidden

    def margins(
        self, suffixes: Sequence[Suffix], shifts: Sequence[Intervention | None]
    ) -> Float[Tensor, "shift suffix"]:
        """log P(yes) - log P(no) after each suffix under each shift, on the CPU."""
        return read([(self, suffixes, shifts)])[0].margins.view(len(shifts), len(suffixes))
