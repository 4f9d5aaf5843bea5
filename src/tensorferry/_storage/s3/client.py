"""botocore's client, and our errors for what S3 answers."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import botocore.config
import botocore.exceptions
import botocore.session

from tensorferry._errors import FileError, InvalidArgumentError
from tensorferry._storage.paths import FileDeniedError, MissingFileError
from tensorferry._storage.store import MissingCheckpointError

ATTEMPTS = 6
TIMEOUT_SECONDS = 30
PARALLEL_REQUESTS = 16

_WRONG_KEY = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_DENIALS = {
    "InvalidAccessKeyId": f"the server knows no such access key: {_WRONG_KEY}",
    "SignatureDoesNotMatch": f"the secret key is wrong: {_WRONG_KEY}",
    "ExpiredToken": "the credentials have expired",
    "InvalidToken": "the session token is wrong: check AWS_SESSION_TOKEN",
    "AccessDenied": f"access is denied: {_WRONG_KEY}, and the bucket's policy",
}
_WRONG_REGION = (
    "PermanentRedirect",
    "TemporaryRedirect",
    "AuthorizationHeaderMalformed",
    "AuthorizationQueryParametersError",
    "IllegalLocationConstraintException",
    "InvalidRegion",
)


class Location(NamedTuple):
    bucket: str
    key: str

    @classmethod
    def of(cls, url: str) -> Self:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        if not bucket:
            raise InvalidArgumentError(f"{url!r} names no bucket, as s3://bucket/key does")
        return cls(bucket, key)

    @property
    def arguments(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}


class Client:
    """With no credentials it goes unsigned, as public buckets allow."""

    def __init__(self) -> None:
        with explaining("setting up", "S3"):
            session = botocore.session.Session()
            self.signed = session.get_credentials() is not None
            config = botocore.config.Config(
                signature_version="s3v4" if self.signed else botocore.UNSIGNED,
                retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
                connect_timeout=TIMEOUT_SECONDS,
                read_timeout=TIMEOUT_SECONDS,
                max_pool_connections=PARALLEL_REQUESTS,
                # Many servers that speak S3 refuse the trailers that carry optional checksums.
                request_checksum_calculation="when_required",
            )
            region = os.environ.get("AWS_REGION") or None  # botocore reads only the older name.
            try:
                self.calls: Any = session.create_client("s3", region, config=config)
            except ValueError as error:
                raise InvalidArgumentError(f"setting up S3 failed: {error}") from None
            self.ca_bundle: str | None = session.get_config_variable("ca_bundle")

    def close(self) -> None:
        self.calls.close()


def refusal(
    action: str, url: str, status: int, error: Mapping[str, str], headers: Mapping[str, str]
) -> Exception:
    """``error`` has the fields of the answer's XML, and ``headers`` has names in lower case."""
    code, failed = error.get("Code", ""), f"{action} {url} failed"
    if code == "NoSuchBucket":
        cause = f"there is no bucket named {Location.of(url).bucket!r}"
        return MissingFileError(errno.ENOENT, f"{failed}: {cause}")
    if code == "NoSuchKey":
        return MissingCheckpointError(f"{failed}: there is no such object or folder")
    if code in _WRONG_REGION:
        region = headers.get("x-amz-bucket-region") or error.get("Region")
        where = f"in the region {region}" if region else "in another region"
        cause = f"the bucket is {where}: set AWS_REGION ({code}: {error.get('Message')})"
        return FileError(errno.EINVAL, f"{failed}: {cause}")
    if code in _DENIALS:
        return FileDeniedError(errno.EACCES, f"{failed}: {_DENIALS[code]}")
    return FileError(
        errno.EIO, f"{failed}: the server said {status} {code} {error.get('Message', '')}"
    )


@contextlib.contextmanager
def explaining(action: str, url: str) -> Iterator[None]:
    try:
        yield
    except botocore.exceptions.ClientError as error:
        answer = error.response.get("ResponseMetadata", {})
        status, headers = answer.get("HTTPStatusCode", 0), answer.get("HTTPHeaders", {})
        raise refusal(action, url, status, error.response.get("Error", {}), headers) from None
    except botocore.exceptions.ParamValidationError as error:
        raise InvalidArgumentError(f"{action} {url} failed: {error}") from None
    except botocore.exceptions.BotoCoreError as error:
        raise FileError(errno.EIO, f"{action} {url} failed: {error}") from None
