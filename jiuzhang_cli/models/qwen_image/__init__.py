"""The parts of Qwen-Image-2.1."""
