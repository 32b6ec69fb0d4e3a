"""TransformerLens-style hooks for vision-language models, with ICT steering and honest evaluation."""

# Names load on first use, so that scoring a file or asking for help does not wait for torch.
from ictlens.errors import InputError
from ictlens.version import __version__
lazy import ictlens.viz as viz
lazy from ictlens.analysis.probes import train_probes
lazy from ictlens.analysis.shifts import mean_shift
lazy from ictlens.asking import ask
lazy from ictlens.benchmarks.answers import score_files
lazy from ictlens.benchmarks.chair import load_chair, score_captions
lazy from ictlens.benchmarks.choice import load_choices, load_mmmu
lazy from ictlens.benchmarks.coco import load_coco
lazy from ictlens.benchmarks.mme import load_mme
lazy from ictlens.benchmarks.open_ended import load_open
lazy from ictlens.benchmarks.pope import load_pope
lazy from ictlens.benchmarks.questions import build_questions
lazy from ictlens.benchmarks.yesno import Question
lazy from ictlens.builtin_photos import sample_photos
lazy from ictlens.causal import causal_effects
lazy from ictlens.comparison import compare
lazy from ictlens.decoding.opera import OPERA
lazy from ictlens.decoding.stepwise import Stepwise
lazy from ictlens.decoding.vcd import VCD
lazy from ictlens.evaluation.methods import Method
lazy from ictlens.evaluation.runner import evaluate
lazy from ictlens.explorer import explore
lazy from ictlens.heads import Head
lazy from ictlens.ict import ICT
lazy from ictlens.interventions import Shift
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.pairs.boxes import CocoBoxes
lazy from ictlens.pairs.load_detector import load_detector
lazy from ictlens.pairs.noise import noised_inputs
lazy from ictlens.recipe import Recipe
lazy from ictlens.report import write_comparison, write_report
lazy from ictlens.results import Results
lazy from ictlens.samples import Photo
lazy from ictlens.sweeps import sweep
lazy from ictlens.transferring import head_outputs, transfer

__all__ = [
    "ICT",
    "OPERA",
    "VCD",
    "CocoBoxes",
    "Head",
    "HookedLVLM",
    "InputError",
    "Method",
    "Photo",
    "Question",
    "Recipe",
    "Results",
    "Shift",
    "Stepwise",
    "__version__",
    "ask",
    "build_questions",
    "causal_effects",
    "compare",
    "evaluate",
    "explore",
    "head_outputs",
    "load_chair",
    "load_choices",
    "load_coco",
    "load_detector",
    "load_mme",
    "load_mmmu",
    "load_open",
    "load_pope",
    "mean_shift",
    "noised_inputs",
    "sample_photos",
    "score_captions",
    "score_files",
    "sweep",
    "train_probes",
    "transfer",
    "viz",
    "write_comparison",
    "write_report",
]
