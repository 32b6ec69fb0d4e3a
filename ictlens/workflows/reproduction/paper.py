"""The figures that the ICT paper (arXiv 2411.15268) and LLaVA's authors report, to print beside ours."""

import csv
from pathlib import Path

MODELS = ("LLaVA-1.5", "Qwen-VL")

PLAIN_LLAVA_F1 = {"coco_pope_random": 87.3, "coco_pope_popular": 86.1, "coco_pope_adversarial": 84.2}
"""Greedy LLaVA-1.5-7B under its authors' protocol (arXiv 2310.03744)."""
SETUP_NOTE = (
    "This is plain greedy decoding with LLaVA's own prompt and padded images. If a full run of the 7B model is far "
    "from the published F1, mend the set-up before reading on. LLaVA's authors used an older COCO-random file, which "
    "has 90 fewer questions whose answer is no."
)

LATENCY_TOKENS = (20, 50, 80)
LATENCY_MS = {
    "plain": (405.3, 934.6, 1440.0),
    "ict": (415.9, 931.9, 1485.5),
    "vcd": (988.9, 2031.7, 3077.5),
    "opera": (1371.7, 3294.1, 5717.3),
}
"""Table 2: LLaVA-1.5 on one H800."""

MME_NOTE = (
    "The paper draws MME without numbers. Its text gives ICT's gain on existence + count + position + color as "
    "+80.51 (LLaVA-1.5) and +34.67 (Qwen-VL), and on commonsense reasoning as +10 and +9.5."
)
OPERA_NOTE = (
    "Under the paper's protocol, OPERA gets the bare question, as in its own scripts. The row below it is plain greedy "
    "decoding of that same prompt."
)
REPOPE_NOTE = (
    "The coco_repope tables score POPE's COCO questions by RePOPE's corrected labels, without the ambiguous ones "
    "(Neuhaus and Hein, arXiv 2504.15707). The ICT paper has no figures for them."
)
SWEEP_NOTE = "In the paper's Figure 6, F1 falls for a negative alpha, and peaks at a middling alpha and K."


def pope() -> dict[tuple[str, str, str], str]:
    """Tables 1 and 3 as "accuracy / F1", by model, benchmark and method. Its "Regular" is `sampled`."""
    with Path(__file__).with_name("paper_pope.csv").open(newline="") as file:
        return {
            (row["model"], row["benchmark"], row["method"]): f"{row['accuracy']} / {row['f1']}"
            for row in csv.DictReader(file)
        }
