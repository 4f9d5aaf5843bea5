"""Moves tensors between processes and hosts."""
