"""The socket that the HTTP server listens on, and its TLS files."""

import errno
import socket
import ssl
from pathlib import Path

from lorikeet_router.errors import LaunchError

_BACKLOG = 2048


def listen(hostname: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        found = socket.getaddrinfo(hostname.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise LaunchError(
                f"port {port} is in use; stop what uses it, or choose another {flag}"
            ) from error
        if code == errno.EACCES:
            raise LaunchError(
                f"this user may not listen on port {port}; choose a {flag} above 1023"
            ) from error
        raise LaunchError(
            f"{hostname!r} is not an address of this machine; give --hostname one, such as 127.0.0.1"
        ) from error


def check_certificate(certificate: Path, key: Path | None) -> None:
    """Refuse unusable TLS files now, and not after the model has loaded."""

    def refuse_password() -> str:  # or OpenSSL would ask for it on the terminal
        raise LaunchError("the TLS key is encrypted; remove its passphrase with 'openssl pkey'")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        cause = getattr(error, "reason", None) or error.strerror
        raise LaunchError(
            f"the TLS files can't be used ({cause}); give --ssl-certfile a certificate in PEM format, "
            "and --ssl-keyfile its own private key"
        ) from error


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return (
        f"{scheme}://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"
    )
