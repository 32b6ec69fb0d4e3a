"""Write a checkpoint with LLaVA-1.5's widths, processor and 576 image tokens, but random weights.

python benchmarks/llava_shape.py CONFIG_FOLDER OUT [LAYERS]

The vision tower is cut in the same proportion as the language model, so their shares of the work stay as they are.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

source, out, layers = (*sys.argv[1:], 32)[:3]
config = AutoConfig.from_pretrained(source)
config.vision_config.num_hidden_layers = max(2, 24 * int(layers) // 32)
config.text_config.num_hidden_layers = int(layers)
torch.manual_seed(0)
AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(out)
AutoProcessor.from_pretrained(source).save_pretrained(out)
