"""TransformerLens-style hooks for vision-language models, with ICT steering and honest evaluation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ictlens.errors import InputError
from ictlens.version import __version__

if TYPE_CHECKING:
    from ictlens import viz as viz
    from ictlens.analysis.probes import train_probes as train_probes
    from ictlens.analysis.shifts import mean_shift as mean_shift
    from ictlens.asking import ask as ask
    from ictlens.benchmarks.answers import score_files as score_files
    from ictlens.benchmarks.chair import load_chair as load_chair
    from ictlens.benchmarks.chair import score_captions as score_captions
    from ictlens.benchmarks.choice import load_choices as load_choices
    from ictlens.benchmarks.choice import load_mmmu as load_mmmu
    from ictlens.benchmarks.coco import load_coco as load_coco
    from ictlens.benchmarks.mme import load_mme as load_mme
    from ictlens.benchmarks.open_ended import load_open as load_open
    from ictlens.benchmarks.pope import load_pope as load_pope
    from ictlens.benchmarks.questions import build_questions as build_questions
    from ictlens.benchmarks.yesno import Question as Question
    from ictlens.builtin_photos import sample_photos as sample_photos
    from ictlens.causal import causal_effects as causal_effects
    from ictlens.comparison import compare as compare
    from ictlens.decoding.opera import OPERA as OPERA
    from ictlens.decoding.stepwise import Stepwise as Stepwise
    from ictlens.decoding.vcd import VCD as VCD
    from ictlens.evaluation.methods import Method as Method
    from ictlens.evaluation.runner import evaluate as evaluate
    from ictlens.explorer import explore as explore
    from ictlens.heads import Head as Head
    from ictlens.ict import ICT as ICT
    from ictlens.interventions import Shift as Shift
    from ictlens.models.hooked import HookedLVLM as HookedLVLM
    from ictlens.pairs.boxes import CocoBoxes as CocoBoxes
    from ictlens.pairs.load_detector import load_detector as load_detector
    from ictlens.pairs.noise import noised_inputs as noised_inputs
    from ictlens.recipe import Recipe as Recipe
    from ictlens.report import write_comparison as write_comparison
    from ictlens.report import write_report as write_report
    from ictlens.results import Results as Results
    from ictlens.samples import Photo as Photo
    from ictlens.sweeps import sweep as sweep
    from ictlens.transferring import head_outputs as head_outputs
    from ictlens.transferring import transfer as transfer

# Names load on first use, so that scoring a file or asking for help does not wait for torch.
_HOMES = {
    "CocoBoxes": "pairs.boxes",
    "Head": "heads",
    "HookedLVLM": "models.hooked",
    "ICT": "ict",
    "Method": "evaluation.methods",
    "OPERA": "decoding.opera",
    "Photo": "samples",
    "Question": "benchmarks.yesno",
    "Recipe": "recipe",
    "Results": "results",
    "Shift": "interventions",
    "Stepwise": "decoding.stepwise",
    "VCD": "decoding.vcd",
    "ask": "asking",
    "build_questions": "benchmarks.questions",
    "causal_effects": "causal",
    "compare": "comparison",
    "evaluate": "evaluation.runner",
    "explore": "explorer",
    "head_outputs": "transferring",
    "load_chair": "benchmarks.chair",
    "load_choices": "benchmarks.choice",
    "load_coco": "benchmarks.coco",
    "load_detector": "pairs.load_detector",
    "load_mme": "benchmarks.mme",
    "load_mmmu": "benchmarks.choice",
    "load_open": "benchmarks.open_ended",
    "load_pope": "benchmarks.pope",
    "mean_shift": "analysis.shifts",
    "noised_inputs": "pairs.noise",
    "sample_photos": "builtin_photos",
    "score_captions": "benchmarks.chair",
    "score_files": "benchmarks.answers",
    "sweep": "sweeps",
    "train_probes": "analysis.probes",
    "transfer": "transferring",
    "write_comparison": "report",
    "write_report": "report",
}

__all__ = ["InputError", "__version__", "viz", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "viz":
        return import_module("ictlens.viz")
    if name not in _HOMES:
        raise AttributeError(f"module 'ictlens' has no attribute {name!r}")
    return getattr(import_module(f"ictlens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
