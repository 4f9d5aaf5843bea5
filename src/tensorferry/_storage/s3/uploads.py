"""Writing an object, which appears whole or not at all."""

import collections
import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tensorferry._errors import FerryError
from tensorferry._storage.s3.client import Client, Location, explaining
from tensorferry._storage.store import Content

_PART_BYTES = 16 << 20
_MAX_PARTS = 10_000
_PARALLEL_PARTS = 8


def upload(s3: Client, url: str, content: Content) -> None:
    calls, where = s3.calls, Location.of(url).arguments
    part_bytes = max(_PART_BYTES, -(-content.nbytes // _MAX_PARTS))
    with explaining("saving", url):
        if content.nbytes <= part_bytes:
            (whole,) = _parts(content, part_bytes)
            calls.put_object(**where, Body=whole)
            return
        where["UploadId"] = calls.create_multipart_upload(**where)["UploadId"]
    try:
        with explaining("saving", url):
            parts = _upload_parts(calls, where, _parts(content, part_bytes))
            calls.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
    except BaseException:
        with contextlib.suppress(FerryError), explaining("saving", url):
            calls.abort_multipart_upload(**where)
        raise


def _upload_parts(calls: Any, where: dict[str, str], parts: Iterator[bytearray]) -> list[Any]:
    """Returns only once no part is on its way, since one could outlast the abort."""

    def send(number: int, part: bytearray) -> dict[str, Any]:
        answer = calls.upload_part(**where, PartNumber=number, Body=part)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    sent: list[Any] = []
    running: collections.deque[Future[Any]] = collections.deque()
    with ThreadPoolExecutor(_PARALLEL_PARTS, "ferry-s3") as pool:
        for number, part in enumerate(parts, 1):
            running.append(pool.submit(send, number, part))
            if len(running) == _PARALLEL_PARTS:
                sent.append(running.popleft().result())
        return sent + [each.result() for each in running]


def _parts(content: Content, nbytes: int) -> Iterator[bytearray]:
    """All but the last have one size, as some servers demand."""
    part = bytearray()
    for piece in content.pieces():
        rest = piece.data
        while len(rest):
            if len(part) == nbytes:
                yield part
                part = bytearray()
            room = nbytes - len(part)
            part += rest[:room]
            rest = rest[room:]
    yield part
