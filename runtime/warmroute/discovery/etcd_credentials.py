"""Certificates and a password for etcd, in a folder laid out as a mounted Secret is."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from warmroute.protocol.endpoints import Endpoint
from warmroute.protocol.errors import SetupError


@dataclass(frozen=True)
class EtcdCredentials:
    """The contents of the folder's files. Each is None where there is no such file."""

    ca: bytes | None = None
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)
    username: str | None = None
    password: str | None = field(default=None, repr=False)

    @property
    def has_certificates(self) -> bool:
        return self.ca is not None or self.certificate is not None


def read_credentials(folder: Path | None) -> EtcdCredentials:
    if folder is None:
        return EtcdCredentials()
    names = ("ca.crt", "tls.crt", "tls.key", "username", "password")
    try:
        # A broken link to a certificate must not pass for a folder that has none.
        files = {name: (folder / name).read_text("utf-8-sig") for name in names if os.path.lexists(folder / name)}
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(
            f"cannot read the etcd credentials in {folder} ({type(error).__name__}): check the files"
        ) from None
    if not files:
        raise SetupError(f"{folder} has no etcd credentials: put in it any of {', '.join(names)}")
    for pair in (names[1:3], names[3:]):
        if sum(name in files for name in pair) == 1:
            raise SetupError(f"the etcd credentials in {folder} need both {pair[0]} and {pair[1]}: add the other")
    ca, certificate, private_key = (files[name].encode() if name in files else None for name in names[:3])
    # An editor or `echo` ends the file with a newline.
    username, password = (files[name].rstrip("\r\n") if name in files else None for name in names[3:])
    credentials = EtcdCredentials(ca, certificate, private_key, username, password)
    if not credentials.has_certificates and (others := sorted([*folder.glob("*.crt"), *folder.glob("*.pem")])):
        raise SetupError(f"{others[0]} would not be used: name etcd's CA ca.crt, and a client's certificate tls.crt")
    return credentials


def with_tls_where_asked(endpoints: Sequence[Endpoint], credentials: EtcdCredentials) -> Sequence[Endpoint]:
    """Certificates ask for TLS to every endpoint, and so does one `https://` where there is a password to guard."""
    if credentials.has_certificates:
        reason = "--etcd-credentials has certificates"
    elif credentials.password is not None and any(endpoint.scheme == "https" for endpoint in endpoints):
        reason = "its other endpoints guard the password with TLS"
    else:
        return endpoints
    if plain := next((endpoint for endpoint in endpoints if endpoint.scheme == "http"), None):
        secured = replace(plain, scheme="https")
        raise SetupError(f"--etcd has {plain}, which is not encrypted, though {reason}; write {secured}")
    return [replace(endpoint, scheme="https") for endpoint in endpoints]
