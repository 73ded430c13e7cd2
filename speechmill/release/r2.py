"""The store on Cloudflare R2. The one module that knows boto3.

Verification rests on R2's ETags: an object's MD5, or for a multipart object the MD5 of its parts'
MD5s and their count. Comparing one with the file's proves an upload without a download.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
import botocore.retryhandler
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError
from botocore.utils import conditionally_calculate_md5

from speechmill.base.errors import Unavailable, UserError
from speechmill.base.files import atomic_output
from speechmill.base.progress import Advance, note
from speechmill.base.s3.refusals import KEY_STATUSES, explain, may_pass
from speechmill.base.s3.settings import Access
from speechmill.base.s3.signing import Keys, isolated_session

_MIB = 2**20
_PART_BYTES = 16 * _MIB
_MAX_PARTS = 10_000
_PARALLEL_PARTS = 8

_ATTEMPTS = 8
# An address that has never answered is more likely wrong than down.
_ATTEMPTS_UNANSWERED = 3


def part_bytes(file_bytes: int) -> int:
    """R2 wants parts of equal size, and at most 10,000. The stored ETag depends on this size."""
    return max(_PART_BYTES, -(-file_bytes // (_MAX_PARTS * _MIB)) * _MIB)


class R2Store:
    def __init__(self, bucket: str, prefix: str, access: Access, *, patient: bool = True) -> None:
        self._attempts, timeout_s = (_ATTEMPTS, 60) if patient else (2, 10)
        self._bucket = bucket
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self._answered = False
        self._access, self._keys = access, Keys(access)
        self._client = _connect(access, self._keys, self._attempts, timeout_s)
        self._client.meta.events.register("needs-retry.s3", self._after_attempt)

    def url(self, key: str = "") -> str:
        return f"s3://{self._bucket}/{self._prefix}{key}".rstrip("/")

    def check(self) -> None:
        # Starting an upload proves the right to write, and makes no object.
        where = self._where(f".check-{os.urandom(8).hex()}")
        with self._explained(""):
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            upload = self._client.create_multipart_upload(**where)["UploadId"]
            self._client.abort_multipart_upload(**where, UploadId=upload)

    def list(self, prefix: str) -> dict[str, int]:
        with self._explained(prefix):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + prefix
            )
            found = (item for page in pages for item in page.get("Contents", ()))
            return {item["Key"].removeprefix(self._prefix): item["Size"] for item in found}

    def put_file(self, key: str, path: Path, advance: Advance = lambda _: None) -> None:
        size, etag = path.stat().st_size, _file_etag(path)
        config = TransferConfig(
            multipart_threshold=_PART_BYTES + 1,
            multipart_chunksize=part_bytes(size),
            max_concurrency=_PARALLEL_PARTS,
            preferred_transfer_client="classic",  # The CRT client would ignore our settings.
        )
        with self._explained(key):
            if self._etag(key) == etag:
                advance(size)
                return
            # Not `upload_file`, which hides the error's code. NoSuchUpload answers a repeated
            # request to complete an upload, when only the reply to the first one was lost.
            with _unless("NoSuchUpload"), create_transfer_manager(self._client, config) as manager:
                progress = [ProgressCallbackInvoker(advance)]
                manager.upload(str(path), self._bucket, self._prefix + key, None, progress).result()
            if self._etag(key) != etag:
                raise Unavailable(f"{self.url(key)} differs from {path}. Try again.")

    def get_file(self, key: str, path: Path, advance: Advance = lambda _: None) -> None:
        with self._explained(key), atomic_output(path) as aside, aside.open("wb") as file:
            self._client.download_fileobj(**self._where(key), Fileobj=file, Callback=advance)

    def read(self, key: str) -> bytes | None:
        with self._explained(key), _unless("NoSuchKey"):
            return self._client.get_object(**self._where(key))["Body"].read()
        return None

    def swap(self, key: str, old: bytes | None, new: bytes) -> bool:
        condition = {"IfNoneMatch": "*"} if old is None else {"IfMatch": f'"{_md5(old).hex()}"'}
        lost = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
        with self._explained(key), _unless(*lost):
            if old is not None and self._etag(key) is None:  # MinIO ignores If-Match on no object.
                return False
            self._client.put_object(**self._where(key), Body=new, **condition)
            return True
        return False

    def delete(self, key: str) -> None:
        with self._explained(key):
            self._client.delete_object(**self._where(key))

    def _where(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _etag(self, key: str) -> str | None:
        with _unless("404", "NoSuchKey"):
            return self._client.head_object(**self._where(key))["ETag"]
        return None

    def _after_attempt(
        self, attempts: int, response: Any, caught_exception: Exception | None, **_: Any
    ) -> float | None:
        """The seconds to wait before another attempt, for the failures that boto3 does not know.

        It also gives up early on a wrong address, explains a long wait, and tries a refused
        request once more with the keys as they now are.
        """
        self._answered |= caught_exception is None
        if caught_exception and not self._answered and attempts >= _ATTEMPTS_UNANSWERED:
            raise caught_exception
        if attempts == _ATTEMPTS // 2:
            note(f"{self.url()} is not responding well: a request has taken {attempts} attempts.")
        if response and response[0].status_code in KEY_STATUSES:
            self._keys.forget()
            if attempts == 1:
                return 0
        if response and attempts < self._attempts and _may_pass(response[1]):
            wait = {"base": "rand", "growth_factor": 2, "attempts": attempts}  # As boto3's own.
            return botocore.retryhandler.delay_exponential(**wait)
        return None

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        """boto3's own messages are dropped, because they can quote the address or a key."""
        try:
            yield
        except ClientError as error:
            code = _code(error)
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if code == "NoSuchBucket":
                raise UserError(
                    f'publish.url: R2 has no bucket "{self._bucket}". Create it, or fix the name.'
                ) from None
            if cause := explain(status, code, self._access, needs="read and write"):
                raise UserError(f"R2 refused access to {self.url(key)}: {cause}") from None
            if _may_pass(error.response):
                raise Unavailable(
                    f"R2 kept failing on {self.url(key)} ({code or status}). Try again later."
                ) from None
            raise UserError(
                f"R2 rejected a request for {self.url(key)} ({code}). Check publish.url and "
                "R2_ENDPOINT_URL."
            ) from None
        except (BotoCoreError, Boto3Error, ResponseParserError) as error:
            raise Unavailable(
                f"Cannot reach {self.url(key)} ({type(error).__name__}). Check R2_ENDPOINT_URL "
                "and the network, then try again."
            ) from None


def _connect(access: Access, keys: Keys, attempts: int, timeout_s: int) -> Any:
    session = isolated_session(keys)
    # The "standard" mode would not retry R2's 429, or a body that was damaged on the way.
    retries = {"mode": "legacy", "total_max_attempts": attempts}
    config = Config(retries=retries, connect_timeout=10, read_timeout=timeout_s)
    for operation in ("PutObject", "UploadPart"):  # Content-MD5 is the checksum that R2 verifies.
        session.register(f"before-call.s3.{operation}", conditionally_calculate_md5)
    try:
        return boto3.Session(botocore_session=session).client(
            "s3", region_name=access.region, endpoint_url=access.endpoint_url, config=config
        )
    except ValueError:
        raise UserError("R2_ENDPOINT_URL is not a valid address. Copy it again from R2.") from None


@contextmanager
def _unless(*codes: str) -> Iterator[None]:
    """Leaves the block quietly when R2 answers with one of these error codes."""
    try:
        yield
    except ClientError as error:
        if _code(error) not in codes:
            raise


def _may_pass(reply: dict[str, Any]) -> bool:
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return may_pass(status, reply.get("Error", {}).get("Code", ""))


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


def _file_etag(path: Path) -> str:
    """The ETag that R2 gives this file once `put_file` has stored it."""
    size = part_bytes(path.stat().st_size)
    with path.open("rb") as file:
        parts = [*map(_md5, iter(lambda: file.read(size), b""))] or [_md5(b"")]
    if len(parts) == 1:
        return f'"{parts[0].hex()}"'
    return f'"{_md5(b"".join(parts)).hex()}-{len(parts)}"'
