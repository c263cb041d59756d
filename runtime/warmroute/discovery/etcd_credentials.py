"""Certificates and a password for etcd, in a folder laid out as a mounted Secret is."""

from dataclasses import dataclass, field
from pathlib import Path

from warmroute.protocol.errors import SetupError


@dataclass(frozen=True)
class EtcdCredentials:
    ca: bytes | None = None
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)
    username: str | None = None
    password: str | None = field(default=None, repr=False)


def read_credentials(folder: Path | None) -> EtcdCredentials:
    if folder is None:
        return EtcdCredentials()
    names = ("ca.crt", "tls.crt", "tls.key", "username", "password")
    try:
        files = {name: (folder / name).read_text("utf-8-sig") for name in names if (folder / name).exists()}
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
    return EtcdCredentials(ca, certificate, private_key, username, password)
