"""Where the data comes from, and where it lies once fetched."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_SPLITS = ("random", "popular", "adversarial")
REPOPE = tuple(f"coco_repope_{split}" for split in _SPLITS)
"""POPE's COCO questions with corrected labels, less the ambiguous ones (Neuhaus and Hein, arXiv 2504.15707)."""
SUBSETS = (*(f"{source}_pope_{split}" for source in ("coco", "aokvqa", "gqa") for split in _SPLITS), *REPOPE)

# Of each file's image, text and label values, so that line ends and JSON layout do not matter.
_QUESTION_DIGESTS = {
    "aokvqa_pope_adversarial": "c8ca747c82eb90341a226a892d48fac20d1208ca40dfa51ea993355035d774d1",
    "aokvqa_pope_popular": "3bfb3a845ce2f895cda88f055bfa847f9f04aec6631f3da121c9f9db47edc650",
    "aokvqa_pope_random": "e2cd35ef5c01d9c35178e21fb5bd4d229d83d7bf6b87e41f4cf57e1bf918dc30",
    "coco_pope_adversarial": "ef4f87b8bd593a00ba49089c6217ca6491f28015581aaad6a40c94c2a667cd05",
    "coco_pope_popular": "fa4421302a36edc1de8503808d861e2147b47a627a1dcba5006abb84c5390d72",
    "coco_pope_random": "7434e9196d592905f9a965c4e1a68b3fbd5446d4b499b756256b06997814d3ea",
    "coco_repope_adversarial": "203655edc50479adfd691ab3d19a779991ca637cd09ffb598769979612c5f01b",
    "coco_repope_popular": "b8d8ae8f7ee8354e57f50c5aae72ca1522b0c6755f4f989072bcb4e58f5042f5",
    "coco_repope_random": "fd2a5e79cc4124b65b0dc0d6306ef40446a3a4e078773a4486d33f936eb0b9b0",
    "gqa_pope_adversarial": "47b4b11088874057b36863cfc9bc716d8577e8f30c4148df8bdac6cd7accf6dd",
    "gqa_pope_popular": "0c18159503e2819aabfdce14b3ebcaa81cceb22470012bef1fec1cbc7b0146a7",
    "gqa_pope_random": "d659866dadb7abd76f23997543edae4e1da24dee5ce943ccde4630334e39a9f0",
}


@dataclass(frozen=True)
class Sources:
    """The public addresses. Give others to fetch from a mirror."""

    pope: str = "https://raw.githubusercontent.com/RUCAIBox/POPE/3df3ba1b11/output"
    coco: str = "https://s3.amazonaws.com/images.cocodataset.org"
    annotations_sha256: str = "031296bbc80c45a1d1f76bf9a90ead27e94e99ec629208449507a4917a3bf009"
    question_digests: Mapping[str, str] = frozendict(_QUESTION_DIGESTS)
    repope: str = "https://raw.githubusercontent.com/YanNeu/RePOPE/127ad0fa5a/annotations"

    def questions(self, subset: str) -> str:
        source, _, split = subset.split("_")
        if subset in REPOPE:
            return f"{self.repope}/{subset}.json"
        if source == "coco":
            return f"{self.pope}/coco/{subset}.json"
        return f"{self.pope}/seem/{source}/{source}_pope_seem_{split}.json"


@dataclass(frozen=True)
class Layout:
    """The folder that `ictlens data` fills and `ictlens reproduce` reads."""

    root: Path

    def questions(self, subset: str) -> Path:
        return self.root / "pope" / f"{subset}.json"

    def images(self, subset: str) -> Path:
        """A-OKVQA's photos are COCO's."""
        return self.root / ("gqa" if subset.startswith("gqa") else "val2014")

    @property
    def fit_instances(self) -> Path:
        return self.root / "fit" / "instances.json"

    @property
    def fit_images(self) -> Path:
        return self.root / "fit" / "images"

    @property
    def annotations(self) -> Path:
        """COCO's archive, from which `fit_instances` is cut."""
        return self.root / "fit" / "annotations_trainval2014.zip"

    @property
    def samples_note(self) -> Path:
        """This file exists if the folder holds the sample photos in place of POPE."""
        return self.root / "SAMPLES.txt"

    @property
    def mme(self) -> Path:
        """MME's authors give it out on request, so it is never fetched."""
        return self.root / "mme"
