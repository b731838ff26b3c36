"""Which objects kpx asks for, and one complete, consistent list of them."""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from kpx.errors import InputError
from kpx.kube.client import Connection, Request
from kpx.kube.decode import decode
from kpx.kube.failures import ApiError
from kpx.kube.objects import HEADLESS_LABEL, PROXY_NAME_LABEL, Object, ObjectKind

FIRST_PAGE = 500  # objects; later pages are sized by what the earlier ones weighed
PAGE_BYTES = 2 << 20
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
# The API's prefix, the resource, and the group as RBAC messages append it.
_RESOURCES: dict[ObjectKind, tuple[str, str, str]] = {
    "Service": ("/api/v1", "services", ""),
    "EndpointSlice": ("/apis/discovery.k8s.io/v1", "endpointslices", ".discovery.k8s.io"),
    "Node": ("/api/v1", "nodes", ""),
    "ServiceCIDR": ("/apis/networking.k8s.io/v1", "servicecidrs", ".networking.k8s.io"),
}


class Selectors(NamedTuple):
    labels: str = ""
    fields: str = ""
    namespace: str = ""


def selectors_for(node_name: str, proxy_name: str | None) -> dict[ObjectKind, Selectors | None]:
    """None for a kind that is not wanted. With `proxy_name` None, Services and slices are unfiltered."""
    escaped = re.sub(r"[\\,=]", r"\\\g<0>", node_name)
    wanted: dict[ObjectKind, Selectors | None] = {
        "Service": Selectors(),
        "EndpointSlice": Selectors(),
        "Node": Selectors(fields=f"metadata.name={escaped}") if node_name else None,
        # Beside another proxy, its addresses would look unallocated.
        "ServiceCIDR": None if proxy_name else Selectors(),
    }
    if proxy_name and not _LABEL_VALUE.fullmatch(proxy_name):
        raise InputError(f"--service-proxy-name {proxy_name!r} is not a label value: use a name such as kpx")
    if proxy_name is not None:
        # A named proxy sees every Service: through a selector, a lost label would look like a deletion.
        label = "" if proxy_name else f"!{PROXY_NAME_LABEL}"
        wanted["Service"] = Selectors(label, "spec.clusterIP!=None")
        # Only the Service's label says whose it is: a hand-written slice does not follow that label.
        wanted["EndpointSlice"] = Selectors(f"!{HEADLESS_LABEL}")
    return wanted


class _ListMeta(Struct, rename="camel"):
    resource_version: str
    next_page: str = field(default="", name="continue")
    remaining_item_count: int = 0


class Page(Struct):
    kind: str
    metadata: _ListMeta
    items: list[msgspec.Raw] | None


class Collection:
    """The objects of one kind that match the selectors."""

    def __init__(self, connection: Connection, kind: ObjectKind, selectors: Selectors) -> None:
        self._connection, self._kind, self._selectors = connection, kind, selectors

    def request(self, verb: str, **query: str | int) -> Request:
        prefix, resource, group = _RESOURCES[self._kind]
        labels, fields, namespace = self._selectors
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        query |= {"labelSelector": labels, "fieldSelector": fields}
        given = {name: value for name, value in query.items() if value}
        return Request(f"{verb} {resource}{group}", f"{prefix}{scope}/{resource}", given)

    def relax(self, error: ApiError) -> bool:
        """Servers before 1.31 refuse to select Services by spec.clusterIP. True if a retry will help."""
        if error.status != 400 or self._kind != "Service" or not self._selectors.fields:
            return False
        self._selectors = self._selectors._replace(fields="")
        return True

    def peek(self) -> Page:
        self._connection.send(self.request("list", limit=1))
        return self._page(self._connection.read())

    def read(self, progress: Callable[[int], None]) -> tuple[list[Object], str]:
        """Every object and the list's resourceVersion, or an ApiError: never a part."""
        try:
            return self._read_pages(progress)
        except ApiError as error:
            self._connection.close()
            if not self.relax(error) and error.status != 410:  # 410: the continue token expired
                raise
        return self._read_pages(progress)

    def _read_pages(self, progress: Callable[[int], None]) -> tuple[list[Object], str]:
        kind, connection = self._kind, self._connection
        objects: list[Object] = []
        version = ""
        # Without a resourceVersion the read is consistent, so a lagging server cannot turn time back.
        connection.send(self.request("list", limit=FIRST_PAGE))
        while True:
            body = connection.read()
            page = self._page(body)
            items, token = page.items or [], page.metadata.next_page
            if version and version != page.metadata.resource_version:
                raise ApiError(
                    f"the pages of the {kind} list are of different versions: check the API server"
                )
            version = page.metadata.resource_version
            if token:  # the server prepares the next page while this one is decoded
                limit = max(50, PAGE_BYTES * len(items) // len(body)) if items else FIRST_PAGE
                connection.send(self.request("list", limit=limit, **{"continue": token}))
            objects += [decode(kind, item) for item in items]
            progress(len(objects))
            if not token:
                return objects, version

    def _page(self, body: bytes) -> Page:
        """Strict, because an answer mistaken for an empty list would remove every rule."""
        try:
            page = msgspec.json.decode(body, type=Page)
            if page.kind == f"{self._kind}List" and page.metadata.resource_version:
                return page
        except (ValueError, RecursionError):
            pass
        raise ApiError(
            f"the answer is not a whole {self._kind} list: "
            "check that --kubeconfig or --master names a Kubernetes API server"
        )
