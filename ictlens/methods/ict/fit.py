"""ICT (Chen et al., arXiv 2411.15268) as one object: fit it, look at it, steer with it, store it."""

import math
import operator
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, cast

from ictlens.core.errors import InputError, check_choice
from ictlens.core.files import check_checkpoints, digest
from ictlens.core.interventions import FwdHooks, Intervention
from ictlens.core.model_id import ModelId
from ictlens.core.processes import from_main
from ictlens.core.provenance import Provenance
from ictlens.core.shift import Shift
from ictlens.core.shipped import or_shipped
from ictlens.core.whereabouts import record_folders
from ictlens.methods.ict import storage
from ictlens.methods.ict.levels import LEVELS, Level, Origin, Positions, Setting, Tuning
from ictlens.methods.ict.recipe import RECIPES, Recipe
from ictlens.methods.look_again.pointer import Look
from ictlens.methods.plus.readout import Plus
from ictlens.tasks.yesno import check_prompt
lazy from ictlens.data.boxes import Detector
lazy from ictlens.methods.ict.pairs import gather, pairs_of
lazy from ictlens.methods.ict.probing import fit_level
lazy from ictlens.methods.ict.split import split
lazy from ictlens.methods.ict.tuning import tune
lazy from ictlens.methods.look_again.training import Teacher, find_heads, weigh
lazy from ictlens.methods.plus.training import fit_plus, yes_direction
lazy from ictlens.models.hooked import HookedLVLM

type Grid = Literal["scaled", "paper"] | Iterable[tuple[float, int]]

_STRENGTHS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
_PAPER_GRID = [(alpha, top_k) for alpha in (8, 16, 24, 32) for top_k in (32, 64, 128, 256)]


@dataclass(frozen=True, eq=False)
class ICT:
    """Fitted steering: which heads tell a clean image from a corrupted one, and their mean shifts."""

    image: Level
    """The whole image corrupted."""
    object: Level
    """One object's boxes corrupted."""
    setting: Setting
    """What `hooks()` uses unless told otherwise."""
    model: ModelId
    origin: Origin
    tuning: Tuning = field(default_factory=Tuning)
    plus: Plus | None = None
    """`ict-plus`, the project's own method. None if the fit's photos gave it nothing to learn from."""
    look: Look | None = None
    """What `look-again` and `vicrop` need. None in a fit from before version 0.4."""

    @classmethod
    def fit(
        cls,
        model: HookedLVLM,
        photos: Any,
        *,
        detector: str | Detector | None = None,
        recipe: str | Recipe = "paper",
        grid: Grid = "scaled",
        positions: Positions = "last",
        holdout: float = 0.25,
        prompt: str = "yes-no",
        estimator: Any = None,
        seed: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> ICT:
        """Find the heads and their shifts on most photos, then tune alpha = beta and K on the rest.

        The same run fits `ict-plus` and `look-again`, on the same photos.

        Args:
            model: The model to steer.
            photos: What `load_coco` or `load_pope` returned, or a folder of images.
            detector: Finds the boxes: a hub id, a folder or a `Detector`. Photos that bring no boxes of
                their own get Grounding DINO.
            recipe: `paper`, `released` (what the authors' code does), or a `Recipe`.
            grid: The (alpha, K) pairs to try, besides no steering. `scaled` fits them to this model's
                activations and number of heads; `paper` is the paper's sixteen.
            positions: Where to steer: the `last` prompt token and every generated one, or `all`.
            holdout: The share of photos that is held back for tuning.
            prompt: The name of the instruction that follows a yes/no question.
            estimator: A scikit-learn classifier to use as the probe.
            seed: Decides noise, folds, the held-back photos and the tuning questions.
            checkpoint: A folder that keeps each photo's work, so that an interrupted fit resumes.
            progress: Show progress bars.
        """
        if isinstance(recipe, str) and recipe not in RECIPES:
            raise InputError(f"unknown recipe {recipe!r}; choose from {', '.join(RECIPES)}")
        recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
        grid = _checked(grid, model.cfg.n_layers * model.cfg.n_heads if recipe.site == "z" else None)
        check_prompt(prompt)
        check_choice("positions", positions, Positions)
        path, folder = model.shared_prefix(), None if checkpoint is None else Path(checkpoint)
        if folder:
            check_checkpoints(folder)
        data = split(
            photos,
            detector=detector,
            recipe=recipe,
            holdout=holdout,
            prompt=prompt,
            seed=seed,
            progress=progress,
            device=model.cfg.device,
        )
        origin = Origin(
            recipe,
            prompt,
            model.prompter.preprocessing,
            seed,
            data.boxes,
            fit_images=tuple(subject.id for subject in data.subjects),
            tuning_images=tuple(data.ids[photo.image] for photo in data.held_back),
            skipped={},
            image_settings=model.prompter.image_settings,
        )
        record_folders(origin.fit_images, [subject.photo.image for subject in data.subjects])
        model_id, direction = model.id, yes_direction(path)
        with TemporaryDirectory(prefix="ictlens-") as spare:
            options: dict[str, Any] = {"recipe": recipe, "seed": seed}
            store = gather(
                path, data.subjects, folder or Path(spare), direction=direction, progress=progress, **options
            )
            image, object_ = from_main(
                lambda: [
                    fit_level(pairs_of(store, name, data.subjects), estimator=estimator, **options) for name in LEVELS
                ]
            )
            lessons = [lesson for subject in data.subjects for lesson in subject.lessons]
            plus = from_main(lambda: fit_plus(store, lessons, direction, origin.provenance(model_id)))
        unseen = image.n_pairs - object_.n_pairs - data.skipped["objects with no box"]
        origin = replace(origin, skipped=dict(data.skipped + Counter({"objects outside the model's view": unseen})))
        off = Setting(0.0, 0.0, image.head_counts[0], positions)
        ict = cls(image, object_, off, model_id, origin)

        candidates = {setting: replace(ict, setting=setting).shift() for setting in [off, *ict.grid(grid)]}
        questions = data.tuning_questions(recipe.objects_per_photo, seed)
        setting, tuning, plus = tune(
            path, questions, data.ids, candidates, plus=plus, prompt=prompt, checkpoint=folder, progress=progress
        )
        teacher = Teacher(path, data.ids, folder, progress)
        look = find_heads(teacher, [subject.photo for subject in data.subjects], ict.provenance)
        look = look and weigh(teacher, look, data.weighing_questions(seed), plus, tuning.yes_bias)
        return replace(ict, setting=setting, tuning=tuning, plus=plus, look=look)

    @property
    def provenance(self) -> Provenance:
        """The model, preprocessing, prompt and photos that it was fitted with."""
        return self.origin.provenance(self.model)

    @property
    def fit_digest(self) -> str:
        """A short hash of what it learned, whatever its setting."""
        return digest([Shift(getattr(self, level).shift).digest for level in LEVELS])[:16]

    @property
    def digest(self) -> str:
        """A short hash of what it learned and of its setting."""
        return digest(self.shift(1, 1, 1).digest, asdict(self.setting), self.tuning.yes_bias)[:16]

    def as_intervention(self) -> Intervention:
        """The shift at the present setting, so that `Method(name, ict)` works."""
        return self.shift()

    def require_plus(self) -> Plus:
        """`plus`, or an error that says why there is none."""
        if self.plus is None:
            raise InputError(
                "this steering has no ict-plus, which comes from `ictlens fit` (version 0.2 or later) on the model "
                "itself, with photos that have both present and absent objects"
            )
        return self.plus

    def require_look(self) -> Look:
        """`look`, or an error that says why there is none."""
        if self.look is None:
            raise InputError(
                "this steering cannot look again, which needs heads that `ictlens fit` (version 0.4 or later) found "
                "on the model itself; fit it again"
            )
        return self.look

    def alpha_for(self, strength: float, top_k: int) -> float:
        """The alpha = beta, to two digits, that makes the shift `strength` times as long as its heads' outputs."""
        vectors = self.shift(1, 1, top_k).vectors
        length, outputs = float(vectors.norm()), float(self.image.norm[vectors.any(-1)].norm())
        return float(f"{strength * outputs / length:.2g}") if length else 0.0

    def grid(self, grid: Grid = "scaled") -> list[Setting]:
        """The settings that a grid stands for on this model, the gentlest first."""
        if grid == "scaled":
            counts = self.image.head_counts
            grid = [(self.alpha_for(strength, top_k), top_k) for strength in _STRENGTHS for top_k in counts]
        elif grid == "paper":
            grid = [(alpha, min(top_k, self.image.accuracy.numel())) for alpha, top_k in _PAPER_GRID]
        assert not isinstance(grid, str)
        settings = dict.fromkeys(Setting(float(a), float(a), top_k, self.setting.positions) for a, top_k in grid)
        return sorted(settings, key=lambda each: float(self.shift(each.alpha, each.beta, each.top_k).vectors.norm()))

    def at(
        self,
        alpha: float | None = None,
        beta: float | None = None,
        top_k: int | None = None,
        *,
        positions: Positions | None = None,
    ) -> ICT:
        """The same fit at another setting. What is left out stays, except that beta follows a given alpha."""
        now, beta = self.setting, alpha if beta is None else beta
        setting = Setting(
            float(now.alpha if alpha is None else alpha),
            float(now.beta if beta is None else beta),
            operator.index(now.top_k if top_k is None else top_k),
            positions or now.positions,
        )
        return replace(self, setting=setting)

    def shift(
        self,
        alpha: float | None = None,
        beta: float | None = None,
        top_k: int | None = None,
        *,
        positions: Positions | None = None,
        transfer: bool = False,
    ) -> Shift:
        """alpha x the image-level shift plus beta x the object-level one, each on its own `top_k` heads.

        Arguments are as for `at`. Only the model that it was fitted on accepts the result, and only if it
        prepares images as the fit did. With `transfer`, any model of the same shape does.
        """
        setting = self.at(alpha, beta, top_k, positions=positions).setting
        made_from = self.provenance.for_any_model() if transfer else self.provenance
        image, object_ = (
            Shift.made_from(made_from, level.shift, setting.positions, self.origin.recipe.site).keep(
                level.top_heads(setting.top_k)
            )
            for level in (self.image, self.object)
        )
        return setting.alpha * image + setting.beta * object_

    def hooks(
        self,
        alpha: float | None = None,
        beta: float | None = None,
        top_k: int | None = None,
        *,
        positions: Positions | None = None,
        transfer: bool = False,
    ) -> FwdHooks:
        """`fwd_hooks` that add `shift(...)`; with no arguments, at the tuned setting."""
        return self.shift(alpha, beta, top_k, positions=positions, transfer=transfer).hooks()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. Only a steering file is ever replaced, and only once the new one is whole."""
        storage.write(Path(path), vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ICT:
        """Read what `save` wrote, or a fit that ships with ictlens: `smolvlm-256m` or `smolvlm-500m`.

        It needs no model.
        """
        return cls(**storage.read(or_shipped(path, "steering.safetensors")))

    @classmethod
    def given(cls, fit: ICT | str | os.PathLike[str]) -> ICT:
        """The fit itself, or the one in a file or of a shipped name."""
        return fit if isinstance(fit, cls) else cls.load(cast(str, fit))

    def __repr__(self) -> str:
        origin, tuning = self.origin, self.tuning
        lines = [f"ICT for {self.model}, fitted on {len(origin.fit_images)} photos, boxes from {origin.boxes}"]
        for name, level in (("image", self.image), ("object", self.object)):
            best = ", ".join(
                f"{head} {level.accuracy[head]:.0%}" for head in level.top_heads(min(3, level.norm.numel()))
            )
            lines.append(f"{name} level: {level.n_pairs} pairs; best heads {best}")
        lines.append(f"setting: {self.setting}")
        if tuning.trials:
            best_accuracy = max(trial["accuracy"] for trial in tuning.trials)
            lines.append(
                f"tuning: {tuning.n_questions} {tuning.sampling} questions on {len(origin.tuning_images)} held-back "
                f"photos; {tuning.trials[0]['accuracy']:.1%} right unsteered, {best_accuracy:.1%} at best; "
                f"yes-bias {tuning.yes_bias:+.2f}"
            )
            if not self.setting.steers:
                lines.append(
                    "a setting is chosen only for a gain beyond luck; hooks(alpha=..., top_k=...) steers all the same"
                )
        elif origin.transferred_from:
            lines.append(f"transferred from {origin.transferred_from}, with its setting and yes-bias")
        else:
            lines.append("tuning: none, since no held-back photo had both a present and an absent object")
        if self.plus and "auroc" in self.plus.held_back and tuning.trials:
            own = self.plus.held_back
            lines.append(
                f"ict-plus: {own['accuracy']:.1%} right on those questions; "
                f"AUROC {own['auroc']:.1%}, and {tuning.trials[0]['auroc']:.1%} unsteered"
            )
        if self.look:
            best = ", ".join(f"{head} {self.look.share[head]:.0%}" for head in self.look.heads[:3])
            lines.append(f"look-again: the heads with most attention in the named object's box are {best}")
        lines += [f"skipped: {reason}: {count}" for reason, count in origin.skipped.items()]
        return "\n  ".join(lines)


def _checked(grid: Grid, n_heads: int | None) -> Grid:
    if isinstance(grid, str):
        if grid not in ("scaled", "paper"):
            raise InputError(f"unknown grid {grid!r}; choose 'scaled', 'paper' or a list of (alpha, top_k)")
        return grid
    pairs = [(float(alpha), operator.index(top_k)) for alpha, top_k in grid]
    for alpha, top_k in pairs:
        if not (math.isfinite(alpha) and 1 <= top_k <= (n_heads or top_k)):
            raise InputError(f"the grid has alpha={alpha}, top_k={top_k}; top_k runs from 1 to {n_heads}")
    return pairs
