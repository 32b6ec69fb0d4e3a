"""The families that ictlens knows, by their config's `model_type`."""

from ictlens.models.families.anyres import AnyRes
from ictlens.models.families.base import Family
from ictlens.models.families.qwen import Patched

FAMILIES: dict[str, Family] = {
    "llava": Family("LLaVA-1.5", pad="do_pad"),
    "llava_next": AnyRes("LLaVA-NeXT"),
    "llava_onevision": AnyRes("LLaVA-OneVision", packing="vision_aspect_ratio", tiles_lone_images=True),
    "qwen_vl": Family("Qwen-VL"),
    "qwen2_vl": Patched("Qwen2-VL"),
    "qwen2_5_vl": Patched("Qwen2.5-VL"),
    "qwen3_vl": Patched("Qwen3-VL"),
    "idefics3": Family("SmolVLM/Idefics3", tiling="do_image_splitting", tile_limit="size"),
    "smolvlm": Family(
        "SmolVLM2", tiling="do_image_splitting", tile_limit="size", samples_video=True, mixes_video=False
    ),
    "gemma3": Family(
        "Gemma 3", tiling="do_pan_and_scan", tile_limit="pan_and_scan_max_num_crops", needs=("token_type_ids",)
    ),
    "internvl": Family("InternVL", tiling="crop_to_patches", tile_limit="max_patches"),
}

UNLISTED = Family("unlisted")

ADDING_A_FAMILY = "docs/adding-a-family.md says how to add it"
