"""HTTP requests to the hub and to S3. Callers set the timeouts, and retry.

DNS lookups run in asyncio's default executor. Nothing else in a running server may use that executor, so that
a stalled DNS server holds up only these requests.
"""

import re
import ssl
import time
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from urllib.request import getproxies

import httpx2
import socksio

from lorikeet_router.storage.disk import Disk
from lorikeet_router.storage.location import OutageError

CHUNK_BYTES = 256 << 10
# The client's own error would quote the URL, which can hold a password.
BAD_PROXY = "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY is not an http://, https:// or socks5:// URL; correct it"


@asynccontextmanager
async def request(
    service: str,
    method: str,
    url: str,
    headers: Mapping[str, str],
    follow_redirects: bool = False,
    content: AsyncIterable[bytes] | None = None,
) -> AsyncIterator[httpx2.Response]:
    """Yield the response before its body is read. A failed connection raises OutageError."""
    disk = Disk(lambda: OutageError("the server's TLS certificates can't be read; try again"))
    tls = await disk.run(_tls_context) if not _tls_context.cache_info().currsize else _tls_context()
    try:
        client = httpx2.AsyncClient(verify=tls, follow_redirects=follow_redirects, timeout=None)
    except (ValueError, httpx2.InvalidURL):
        raise OutageError(f"{service} can't be asked: {BAD_PROXY}") from None
    try:
        async with client, client.stream(method, url, headers=headers, content=content) as response:
            yield response
    except (httpx2.HTTPError, httpx2.InvalidURL, socksio.SOCKSError) as error:
        # Its text can hold a signed address or a header, so not even the log gets it.
        remedy = "try again" + (", or have the operator check the proxy" if _has_proxy() else "")
        raise OutageError(f"the connection to {service} failed ({type(error).__name__}); {remedy}") from None


def outage(
    service: str, status: int, headers: Mapping[str, str], kind: type[OutageError] = OutageError
) -> OutageError:
    wait = retry_after(headers)
    return kind(f"{service} answered {status}; try again{f' in {wait:.0f} seconds' if wait else ''}", wait)


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds for which a service asks to be left alone, or zero."""
    text = headers.get("retry-after", "")
    if date := parsedate_tz(text):
        return max(mktime_tz(date) - time.time(), 0)
    # The hub's own limiter says it in a header that comes with every answer.
    spent = re.search(r"\br=0;\s*t=(\d{1,9})", headers.get("ratelimit", ""))
    return float(text) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text) else float(spent[1]) if spent else 0.0


def _has_proxy() -> bool:
    return not getproxies().keys().isdisjoint(("all", "http", "https"))


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
