"""Refusing a Ray, or a torch under it, that is too old."""

from importlib import import_module

from tensorferry._buffers.versions import OLDEST_TORCH, require_version


def require_ray(user: str, oldest: str) -> None:
    require_version(user, "Ray", import_module("ray").__version__, oldest)
    require_version(user, "torch", import_module("torch").__version__, OLDEST_TORCH)
