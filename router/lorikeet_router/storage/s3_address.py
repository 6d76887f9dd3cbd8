"""A prefix in an S3 bucket, as flags and requests spell it."""

import re
from dataclasses import dataclass

SCHEME = "s3://"


@dataclass(frozen=True, slots=True)
class S3Address:
    bucket: str
    parts: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "S3Address":
        """Parse `s3://bucket/prefix` or `bucket/prefix`. Raises ValueError."""
        bucket, *parts = text.removeprefix(SCHEME).rstrip("/").split("/")
        text.encode()  # a key is UTF-8, and a lone surrogate raises a ValueError
        # Some stores and proxies resolve dots and backslashes, which would lead out of a prefix.
        could_escape = "\\" in text or not {"", ".", ".."}.isdisjoint(parts)
        if could_escape or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", bucket):
            raise ValueError(f"{text!r} is not of the form {SCHEME}bucket/prefix")
        return cls(bucket, tuple(parts))

    def __str__(self) -> str:
        return SCHEME + "/".join((self.bucket, *self.parts))

    def contains(self, other: "S3Address") -> bool:
        return other.bucket == self.bucket and other.parts[: len(self.parts)] == self.parts

    def __truediv__(self, name: str) -> "S3Address":
        return S3Address(self.bucket, (*self.parts, name))

    @property
    def parent(self) -> "S3Address":
        return S3Address(self.bucket, self.parts[:-1])
