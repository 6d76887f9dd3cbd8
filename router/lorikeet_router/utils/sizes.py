"""Sizes in bytes, as people write them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """As in Kubernetes, `64Mi` and `64MiB` count in powers of 1024, and `64M` and `64MB` in thousands."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a size; write it as in 512MiB or 2GB")
    number, prefix, binary = found.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size} bytes"
