"""The figures that the ICT paper reports (arXiv 2411.15268), to print beside ours."""

import csv
from pathlib import Path

MODELS = ("LLaVA-1.5", "Qwen-VL")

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
SWEEP_NOTE = "In the paper's Figure 6, F1 falls for a negative alpha, and peaks at a middling alpha and K."


def pope() -> dict[tuple[str, str, str], str]:
    """Tables 1 and 3 as "accuracy / F1", by model, benchmark and method. Its "Regular" is `sampled`."""
    with Path(__file__).with_name("paper_pope.csv").open(newline="") as file:
        return {
            (row["model"], row["benchmark"], row["method"]): f"{row['accuracy']} / {row['f1']}"
            for row in csv.DictReader(file)
        }
