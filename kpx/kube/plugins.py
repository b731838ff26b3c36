"""Credentials from an exec plugin or auth-provider. Only this path pays for importing `kubernetes`."""

import time
from datetime import datetime
from typing import Any

import msgspec
from kubernetes.client import Configuration
from kubernetes.config.exec_provider import ExecProvider
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader

from kpx.kube.failures import ApiError
from kpx.kube.kubeconfig import Access

RENEW_EARLY = 10


class Issued:
    def __init__(self, token: str, pair: bytes = b"", expires: float = float("inf")) -> None:
        self.token = token
        self.pair = pair  # certificate and key, as PEM
        self._expires = expires

    def expired(self) -> bool:
        return time.time() > self._expires - RENEW_EARLY


def issue(access: Access) -> Issued:
    user = access.user
    try:
        return _run(access) if user.exec else _ask_provider(access)
    except Exception as error:  # the library passes on whatever a plugin's output makes it raise
        name = (user.exec or {}).get("command") or (user.auth_provider or {}).get("name")
        hint = (user.exec or {}).get("installHint") or "check that kubectl works with this kubeconfig"
        raise ApiError(f"the credential plugin {name} failed ({str(error)[:300]}): {hint}") from None


def _run(access: Access) -> Issued:
    cluster: dict[str, Any] = {k: v for k, v in msgspec.to_builtins(access.cluster).items() if v is not None}
    spec = {k: v for k, v in (access.user.exec or {}).items() if v is not None}
    status = ExecProvider(ConfigNode("exec", spec), access.directory, ConfigNode("cluster", cluster)).run()
    certificate, expiry = status.get("clientCertificateData"), status.get("expirationTimestamp")
    if not certificate and not status.get("token"):
        raise ValueError("it gave neither a token nor a certificate")
    return Issued(
        str(status.get("token") or ""),
        f"{certificate}\n{status['clientKeyData']}".encode() if certificate else b"",
        datetime.fromisoformat(expiry).timestamp() if expiry else float("inf"),
    )


def _ask_provider(access: Access) -> Issued:
    document = {
        "current-context": "kpx",
        "contexts": [{"name": "kpx", "context": {"cluster": "kpx", "user": "kpx"}}],
        "clusters": [{"name": "kpx", "cluster": {"server": access.cluster.server}}],
        "users": [{"name": "kpx", "user": {"auth-provider": access.user.auth_provider}}],
    }
    loaded = Configuration()
    KubeConfigLoader(document, config_base_path=access.directory).load_and_set(loaded)
    if not loaded.api_key:
        raise ValueError("it gave no token")
    return Issued(next(iter(loaded.api_key.values())).removeprefix("Bearer "))
