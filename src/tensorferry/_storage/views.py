"""The caller's tensors, as ``load`` and ``save`` see them."""

from tensorferry._buffers import View, view_of
from tensorferry._errors import FerryError


def view_of_named(tensor: object, complaint: str) -> View:
    """An error begins with ``complaint``, which says which of many tensors is at fault."""
    try:
        return view_of(tensor)
    except (TypeError, FerryError) as error:
        raise type(error)(f"{complaint}: {error}") from None
