"""Which store a path or URL is in."""

import re

from tensorferry._errors import InvalidArgumentError, UnavailableError
from tensorferry._storage.disk import Disk
from tensorferry._storage.store import Store

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def store_for(path: str) -> Store:
    if re.match(r"s3:/[^/]", path):
        raise InvalidArgumentError(
            f"{path} has lost a slash, as a URL does in a Path: pass it as text"
        )
    if not (url := _URL.match(path)):
        return Disk()
    if url[1] != "s3":
        raise InvalidArgumentError(f"{url[0]} is not supported: give a path, or an s3:// URL")
    try:
        from tensorferry._storage.s3.store import S3  # botocore is an extra, and slow to import.
    except ModuleNotFoundError as error:
        raise UnavailableError(f"s3:// needs botocore: install tensorferry[s3] ({error})") from None
    return S3()
