"""The original Qwen-VL and Qwen-VL-Chat, with none of the code that their checkpoints ship."""
