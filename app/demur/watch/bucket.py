"""An S3 bucket as a source. boto3 finds the endpoint and the credentials as AWS's own tools do."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from demur.core.errors import OptionError
from demur.watch.sources import Entry, Source


class Bucket(Source):
    shows_whole_files = True

    def __init__(self, address: str) -> None:
        self._address = address
        self._bucket, _, folder = address.removeprefix("s3://").partition("/")
        self._prefix = f"{folder.rstrip('/')}/" if folder else ""
        patience = Config(connect_timeout=10, retries={"mode": "standard"})
        try:
            with self._asking():
                self._s3 = boto3.Session().client("s3", config=patience)
                self._s3.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
        except (OSError, ValueError) as error:
            raise OptionError(str(error), code="unreadable_source") from None

    def list(self) -> Iterator[Entry]:
        pages = self._s3.get_paginator("list_objects_v2")
        with self._asking():
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix):
                for item in page.get("Contents", ()):
                    # Consoles make such keys to stand for folders.
                    if not item["Key"].endswith("/"):
                        name = item["Key"].removeprefix(self._prefix)
                        yield _entry(name, item["Size"], item["ETag"], item["LastModified"])

    def find(self, name: str) -> Entry | None:
        # A listing, since some servers give another time in an object's own headers.
        key = self._prefix + name
        with self._asking():
            page = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=key, MaxKeys=1)
        for item in page.get("Contents", ()):
            if item["Key"] == key:
                return _entry(name, item["Size"], item["ETag"], item["LastModified"])
        return None

    def read(self, name: str) -> bytes:
        with self._asking():
            found = self._s3.get_object(Bucket=self._bucket, Key=self._prefix + name)
            return bytes(found["Body"].read())

    def read_start(self, name: str, size: int) -> bytes:
        with self._asking():
            found = self._s3.get_object(Bucket=self._bucket, Key=self._prefix + name)
            with closing(found["Body"]) as body:
                return bytes(body.read(size))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise OSError(f"{self._address} cannot be read: {error}") from error


def _entry(name: str, size: int, etag: str, modified: datetime) -> Entry:
    return Entry(name, size, f"{etag}:{modified.timestamp()}", etag)
