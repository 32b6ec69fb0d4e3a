"""What a reproduction needs, and which of it is there. Nothing here loads a model."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ictlens.core.errors import InputError
from ictlens.data.boxes import DEFAULT_DETECTOR
from ictlens.data.coco import load_coco
from ictlens.data.photos import Photo
from ictlens.data.sources import SUBSETS, Layout
from ictlens.tasks.mme import load_mme
from ictlens.tasks.pope import load_pope
from ictlens.tasks.yesno import Question
from ictlens.workflows.reproduction.paper import PLAIN_LLAVA_F1

CALIBRATION = SUBSETS[0]


@dataclass(frozen=True)
class Inputs:
    """What was found, and why the rest was not."""

    pope: dict[str, list[Question]]
    fit_photos: list[Photo]
    mme: list[Question]
    missing: dict[str, str]

    @property
    def setup(self) -> list[list[Question]]:
        """The subsets on which plain LLaVA has a published score."""
        return [questions for name, questions in self.pope.items() if name in PLAIN_LLAVA_F1]


@dataclass(frozen=True)
class Plan:
    """Where a reproduction's inputs are. An experiment whose input is missing is left out, and listed."""

    data: Path
    mme: str | None = None
    detector: str = DEFAULT_DETECTOR
    transfer_from: Path | None = None

    @cached_property
    def inputs(self) -> Inputs:
        layout, pope, missing = Layout(self.data), {}, {}
        for subset in SUBSETS:
            file, folder = layout.questions(subset), layout.images(subset)
            if absent := [path for path in (file, folder) if not path.exists()]:
                missing[subset] = f"no {absent[0]}; run `ictlens data`"
                continue
            questions = load_pope(file, folder)
            if gone := {question.image for question in questions if not question.image.exists()}:
                missing[subset] = f"{len(gone)} of its photos are not in {folder}; run `ictlens data`"
            else:
                pope[subset] = questions

        fit_photos = (
            load_coco(layout.fit_instances, layout.fit_images, boxes_on="stored")
            if layout.fit_instances.exists()
            else []
        )
        if not fit_photos:
            missing["photos to fit on"] = f"no {layout.fit_instances}; run `ictlens data`"
        mme = load_mme(self.mme or layout.mme, categories="paper") if self.mme or layout.mme.exists() else []
        if not mme:
            missing["MME"] = f"no {layout.mme}; ask its authors for it, or pass --mme lmms-lab-encoder/MME"
        if not self.transfer_from:
            missing["transfer"] = "pass --transfer-from with another model's steering"
        elif not self.transfer_from.is_file():
            raise InputError(f"{self.transfer_from}: no such file")
        elif not any(subset.startswith("gqa") for subset in pope):
            missing["transfer"] = "it is scored on GQA, which is missing"
        return Inputs(pope, fit_photos, mme, missing)

    def require(self) -> None:
        """Refuse if neither protocol could fit and score anything."""
        inputs = self.inputs
        if CALIBRATION not in inputs.pope and not (inputs.pope and inputs.fit_photos):
            raise InputError(f"{self.data}: lacks POPE's questions and photos; run `ictlens data`, or see --dry-run")

    def checklist(self, model: str) -> str:
        inputs = self.inputs
        found = {
            **{subset: f"{len(questions)} questions" for subset, questions in inputs.pope.items()},
            "photos to fit on": f"{len(inputs.fit_photos)} photos",
            "MME": f"{len(inputs.mme)} questions",
            "transfer": str(self.transfer_from),
        }
        uses = {
            CALIBRATION: " (and the paper's fit)",
            "photos to fit on": " (our protocol)",
            "transfer": " (Table 3)",
        }
        lines = [
            f"{'missing' if name in inputs.missing else 'found':8}{name}{uses.get(name, '')}: "
            f"{inputs.missing.get(name) or found[name]}"
            for name in (*SUBSETS, "photos to fit on", "MME", "transfer")
        ]
        models = {"model": model, "detector (the paper's fit)": self.detector}
        for what, name in models.items():
            lines.append(f"found   {what}: {name}" if Path(name).exists() else f"needed  {what}: {name}, from the hub")
        return "\n".join(lines)
