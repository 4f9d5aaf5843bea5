"""``save``: tensors into a safetensors file."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorferry._buffers import View
from tensorferry._errors import InvalidArgumentError
from tensorferry._storage import element_types, header, paths
from tensorferry._storage.element_types import ElementType
from tensorferry._storage.replacing import replacing
from tensorferry._storage.views import view_of_named


def save(
    tensors: Mapping[str, Any], path: paths.PathLike, metadata: Mapping[str, str] | None = None
) -> None:
    """Write tensors or arrays as a safetensors file, each name with its values in C order.

    Once this returns, the file is on the disk. If it raises or the process is killed, whatever was
    at ``path`` is still whole. A symbolic link at ``path`` is replaced, not followed.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"the first argument is a dict of tensors, not {type(tensors).__name__}")
    name = paths.name_of(path)
    _check_metadata(metadata)
    try:
        header.check_count(len(tensors))
        views = {key: _view(key, tensor) for key, tensor in tensors.items()}
        entries = header.lay_out({key: _stored(key, view) for key, view in views.items()})
        start = header.encode(entries, metadata)
    except header.FormatError as error:
        raise InvalidArgumentError(paths.printable(f"saving {name} failed: {error}")) from None
    with replacing(name) as file:
        file.write([start, *(views[entry.name] for entry in entries)])


def _check_metadata(metadata: object) -> None:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata is a dict of text, not {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata maps text to text, not {key!r} to {type(value).__name__}")


def _view(name: object, tensor: Any) -> View:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name is text, not {name!r}")
    if name == header.METADATA:
        raise header.FormatError(f"the format reserves the name {name}")
    torch = sys.modules.get("torch")
    if isinstance(tensor, np.ndarray) and not tensor.dtype.isnative:
        tensor = tensor.astype(tensor.dtype.newbyteorder("="))
    elif torch is not None and isinstance(tensor, torch.Tensor):
        tensor = tensor.resolve_conj().resolve_neg()
    return view_of_named(tensor, f"{name!r} cannot be saved")


def _stored(name: str, view: View) -> tuple[ElementType, tuple[int, ...]]:
    kind = element_types.BY_NAME.get(str(view.spec.dtype))
    if kind is None:
        raise header.FormatError(
            f"{name!r} has the dtype {view.spec.dtype}, which the format lacks"
        )
    shape = kind.stored_shape(view.shape)
    header.check_shape(name, list(shape))
    return kind, shape
