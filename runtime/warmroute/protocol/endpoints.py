"""Network addresses as users write them."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from warmroute.protocol.errors import SetupError

_ETCD_PORT = 2379


@dataclass(frozen=True)
class Endpoint:
    """A host, a port and how to speak to them."""

    host: str
    port: int
    # Empty where the user wrote none. It has to stay so on its way to a pod, whose credentials decide on TLS.
    scheme: str = "http"

    @property
    def url_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    def __str__(self) -> str:
        address = f"{self.url_host}:{self.port}"
        return f"{self.scheme}://{address}" if self.scheme else address


def parse_etcd_endpoints(urls: str) -> list[Endpoint]:
    return [_parse(url.strip()) for url in urls.strip(", ").split(",")]


def _parse(url: str) -> Endpoint:
    if "@" in url:
        raise SetupError("--etcd has a password in it, which others could read: use --etcd-credentials")
    try:
        parts = urlsplit(url if "//" in url else f"//{url}")
        if parts.scheme in ("", "http", "https") and parts.hostname and parts.path in ("", "/"):
            return Endpoint(parts.hostname, parts.port or _ETCD_PORT, parts.scheme)
    except ValueError:
        pass
    raise SetupError(
        f"--etcd has {url!r}, which is not an endpoint: write http://HOST:PORT, with commas between several"
    )
