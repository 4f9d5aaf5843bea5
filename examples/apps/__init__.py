"""Applications for the NPU runtime."""
