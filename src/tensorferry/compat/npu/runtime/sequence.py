"""``npu.runtime.sequence``: instruction sequences and their operations."""

from tensorferry.apps._formats.operations import (
    Coord,
    Operation,
    OperationFactory,
    ParseBDId,
    ParseOpCodeString,
    ParseTileCoords,
    RTPOp,
    createOpBin,
    isCT,
    isIT,
    isMT,
    parse_word,
)
from tensorferry.apps._formats.sequence import Sequence

__all__ = [
    "Coord",
    "Operation",
    "OperationFactory",
    "ParseBDId",
    "ParseOpCodeString",
    "ParseTileCoords",
    "RTPOp",
    "Sequence",
    "createOpBin",
    "isCT",
    "isIT",
    "isMT",
    "parse_word",
]
