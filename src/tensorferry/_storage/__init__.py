"""Files, and the safetensors checkpoints in them."""
