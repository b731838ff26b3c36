"""Finds the API server and the user to call it as: a kubeconfig, or the pod's service account."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from kpx.documents.source import TextFile, read_file
from kpx.errors import InputError, KpxError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_FILE_BYTES = 16 << 20


class Cluster(Struct, rename="kebab"):
    server: str | None = None
    certificate_authority: str | None = None
    certificate_authority_data: bytes | None = None
    insecure_skip_tls_verify: bool | None = None
    tls_server_name: str | None = None
    proxy_url: str | None = None
    disable_compression: bool | None = None
    extensions: list[dict[str, Any]] | None = None


class User(Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: bytes | None = None
    client_key: str | None = None
    client_key_data: bytes | None = None
    username: str | None = None
    password: str | None = None
    impersonate: str | None = field(default=None, name="as")
    as_groups: list[str] | None = None
    exec: dict[str, Any] | None = None
    auth_provider: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return "User(...)"  # every field may be a secret


class Access(Struct):
    cluster: Cluster
    user: User
    directory: str = "/"  # of the file that names the user; plugins run there
    namespace: str = ""


class _Context(Struct):
    cluster: str | None = None
    user: str | None = None
    namespace: str | None = None


class _Entry(Struct):
    name: str = ""
    cluster: Cluster | None = None
    user: User | None = None
    context: _Context | None = None


class _File(Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None
    contexts: list[_Entry] | None = None


def default_namespace(kubeconfig: str, context: str = "") -> str:
    """The context's namespace. Empty if it has none, or if there is no usable kubeconfig."""
    try:
        return find_access(kubeconfig, "", context).namespace
    except KpxError:
        return ""


def find_access(kubeconfig: str, master: str, context: str = "") -> Access:
    """--kubeconfig, else the pod's service account, else kubectl's files. --master replaces the server."""
    if kubeconfig:
        return _from_files([Path(kubeconfig)], master, context)
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT") or 443
    if (master or host) and not context and os.path.exists(SERVICE_ACCOUNT / "token"):
        server = master or (f"https://[{host}]:{port}" if ":" in str(host) else f"https://{host}:{port}")
        authority = SERVICE_ACCOUNT / "ca.crt"
        return Access(
            Cluster(server, str(authority) if authority.exists() else None),
            User(token_file=str(SERVICE_ACCOUNT / "token")),
        )
    names = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    if paths := [Path(name) for name in names.split(os.pathsep) if os.path.exists(name)]:
        return _from_files(paths, master, context)
    if master:
        return Access(Cluster(master), User())
    raise KpxError(
        f"no API server is configured (no service account token, and no file at {names}): "
        "pass --kubeconfig FILE, or run kpx in a pod with a service account"
    )


def _from_files(paths: list[Path], master: str, current: str) -> Access:
    """Merge as kubectl does: the first file to define a name wins."""
    clusters: dict[str, Cluster] = {}
    users: dict[str, tuple[User, str]] = {}
    contexts: dict[str, _Context] = {}
    for path in paths:
        file, directory = _read(path), str(path.absolute().parent)
        current = current or file.current_context or ""
        for entry in file.clusters or ():
            cluster = entry.cluster or Cluster()
            _anchor(cluster, directory, "certificate_authority")
            clusters.setdefault(entry.name, cluster)
        for entry in file.users or ():
            user = entry.user or User()
            _anchor(user, directory, "token_file", "client_certificate", "client_key")
            users.setdefault(entry.name, (user, directory))
        for entry in file.contexts or ():
            contexts.setdefault(entry.name, entry.context or _Context())

    where = "kubeconfig " + ", ".join(map(str, paths))
    if current not in contexts and (current or not master):
        problem = f"has no context named {current!r}" if current else "sets no current-context"
        raise InputError(f"{where} {problem}: choose one with `kubectl config use-context`")
    context = contexts.get(current, _Context())
    cluster = clusters.get(context.cluster or "", Cluster())
    cluster.server = master or cluster.server
    if not cluster.server:
        raise InputError(f"{where} names no server for context {current!r}: add one, or pass --master")
    if context.user and context.user not in users:
        raise InputError(f"{where} has no user named {context.user!r}: add it under `users`")
    return Access(cluster, *users.get(context.user or "", (User(), "/")), context.namespace or "")


def _anchor(section: Struct, directory: str, *fields: str) -> None:
    for name in fields:
        if path := getattr(section, name):
            setattr(section, name, os.path.join(directory, path))


def _read(path: Path) -> _File:
    source = TextFile(str(path), read_file(str(path), MAX_FILE_BYTES))
    document = next(source.documents(), None)
    try:
        return msgspec.convert(document.value if document else {}, _File)
    except ValueError as error:
        raise InputError(f"{path} is not a usable kubeconfig: {error}") from None
