"""Checkpoint loading and file I/O beside safetensors, fastsafetensors, Run:ai and fio."""
