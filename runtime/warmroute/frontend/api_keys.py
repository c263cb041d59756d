"""Checks a request's bearer token."""

import hmac
import os
import re

from warmroute.protocol.errors import Fault, RequestError, SetupError
from warmroute.spec.commands import API_KEYS_VARIABLE


class ApiKeys:
    def __init__(self, keys: str | None) -> None:
        """Keys are separated by commas or white space. With None, every request is let in."""
        self._keys = None if keys is None else [os.fsencode(key) for key in re.findall(r"[^\s,\ufeff]+", keys)]
        self.are_needed = keys is not None
        if self._keys == []:
            raise SetupError(f"{API_KEYS_VARIABLE} holds no key: put one in it, or unset it to serve without keys")

    def check(self, authorization: str) -> None:
        if self._keys is None:
            return
        scheme, _, token = authorization.partition(" ")
        # Headers are decoded as Latin-1, so this gives back the bytes that were sent.
        sent = token.strip().encode("latin-1")
        if scheme.lower() != "bearer" or not any(hmac.compare_digest(sent, key) for key in self._keys):
            message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            raise RequestError(message, fault=Fault.UNAUTHENTICATED)
