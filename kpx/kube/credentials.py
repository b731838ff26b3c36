"""The headers and TLS context for the next request. Files are read afresh, because they rotate."""

import base64
import os
import re
import ssl
import threading
from typing import TYPE_CHECKING

from kpx.kube.failures import ApiError
from kpx.kube.kubeconfig import Access

if TYPE_CHECKING:
    from kpx.kube.plugins import Issued

_TOKEN = re.compile(r"[ -~]+")


class Credentials:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._lock = threading.RLock()
        self._files: dict[str, bytes] = {}
        self._issued: Issued | None = None
        self._context: tuple[tuple[bytes, bytes], ssl.SSLContext] | None = None

    def headers(self) -> list[tuple[str, str]]:
        user = self._access.user
        headers = [("Impersonate-Group", group) for group in user.as_groups or ()]
        if user.impersonate:
            headers.append(("Impersonate-User", user.impersonate))
        if token := self._token():
            # http.client would put a bad header's value in its exception.
            if not _TOKEN.fullmatch(token):
                raise ApiError("the token holds a line break or a character outside ASCII: replace it")
            headers.append(("Authorization", f"Bearer {token}"))
        elif user.username:
            headers.append(("Authorization", basic_auth(user.username, user.password or "")))
        return headers

    def context(self) -> ssl.SSLContext:
        """The same object for as long as the certificates stay the same."""
        cluster, user = self._access.cluster, self._access.user
        with self._lock:
            authority = cluster.certificate_authority_data or self._read(cluster.certificate_authority)
            certificate = user.client_certificate_data or self._read(user.client_certificate)
            key = user.client_key_data or self._read(user.client_key)
            pair = certificate + b"\n" + key if certificate else self._from_plugin()[1]
            if not self._context or self._context[0] != (authority, pair):
                try:
                    self._context = (authority, pair), self._build(authority, pair)
                except (OSError, ValueError) as error:
                    if not self._context:  # otherwise a rotation is half done, and the old pair still works
                        raise ApiError(
                            f"cannot load the CA, client certificate or key ({error}): "
                            "check that they are unencrypted PEM and belong together"
                        ) from None
            return self._context[1]

    def rejected(self) -> None:
        """After a 401, a plugin is asked again even if what it issued has not expired."""
        with self._lock:
            self._issued = None

    def _token(self) -> str:
        user = self._access.user
        if user.token_file and (not user.token or os.path.exists(user.token_file)):
            return self._read(user.token_file).decode("utf-8-sig", "replace").strip()
        return (user.token or "").strip() or self._from_plugin()[0]

    def _from_plugin(self) -> tuple[str, bytes]:
        user = self._access.user
        if user.token or user.token_file or not (user.exec or user.auth_provider):
            return "", b""
        from kpx.kube.plugins import issue

        with self._lock:
            if not self._issued or self._issued.expired():
                self._issued = issue(self._access)
            return self._issued.token, self._issued.pair

    def _read(self, path: str | None) -> bytes:
        """A file that is missing or empty in mid-rotation counts as unchanged."""
        if not path:
            return b""
        problem = "it is empty"
        try:
            with open(path, "rb") as file:
                if data := file.read(4 << 20):
                    self._files[path] = data
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", None) or str(error)
        if path not in self._files:
            raise ApiError(f"cannot read {path}: {problem}; check the paths in the kubeconfig")
        return self._files[path]

    def _build(self, authority: bytes, pair: bytes) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as Go: the CA may be an intermediate
        if self._access.cluster.insecure_skip_tls_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif authority:
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
        if pair:
            # ssl loads keys only from a path; this one keeps the key off the disk.
            with open(os.memfd_create("kpx-client-key"), "wb", buffering=0) as file:
                file.write(pair)
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        return context


def basic_auth(name: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()
