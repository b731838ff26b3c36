"""List, then watch for ever, through any outage."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from tenacity import RetryCallState, Retrying, retry_if_result, wait_random_exponential

from kpx.kube.client import Client, Connection
from kpx.kube.failures import ApiError
from kpx.kube.listing import Collection, Selectors, selectors_for
from kpx.kube.objects import Changed, Listed, ObjectKind
from kpx.kube.stream import Garbled, changes

log = logging.getLogger(__name__)

# A quiet watch may carry no bytes at all, not even bookmarks. So the server is asked to end each one
# after this long, and one that outlasts that by GRACE is dead: 45 s at most, as with client-go's pings.
WATCH_SECONDS = (30, 40)
GRACE = 5
STEADY = 2  # a watch that lasted this long was working, and the back-off starts afresh
MAX_RETRY_AFTER = 60
BACK_OFF = wait_random_exponential(multiplier=0.25, min=0.05, max=5)
SLOW_BACK_OFF = wait_random_exponential(multiplier=2, min=1, max=120)

Emit = Callable[[Listed | Changed], None]


def watchers(client: Client, node_name: str, service_proxy_name: str, emit: Emit) -> "list[Watcher]":
    wanted = selectors_for(node_name, service_proxy_name)
    return [Watcher(client, kind, selectors, emit) for kind, selectors in wanted.items()]


class Watcher:
    """With `selectors` None the kind is not wanted, and stays empty."""

    def __init__(self, client: Client, kind: ObjectKind, selectors: Selectors | None, emit: Emit) -> None:
        self.kind = kind
        self._client, self._emit = client, emit
        self._wanted = selectors is not None
        self._connection = Connection(client)
        self._collection = Collection(self._connection, kind, selectors or Selectors())
        self._version = ""  # where to resume; empty when a list is due
        self._alive_at = time.monotonic()
        self._listed = False
        self._absent = False  # an optional kind that the cluster lacks or forbids
        self._interrupted = False  # the last request failed
        self._flapping = False  # the last watch was accepted, and then failed at once

    def age(self) -> float:
        """Seconds since the server last proved this watch alive; up to 40 when all is well and quiet."""
        return time.monotonic() - self._alive_at if self._wanted and not self._absent else 0.0

    def run(self) -> None:
        """Never returns. Whatever escapes is a bug, or came from `emit`."""
        if not self._wanted:
            self._emit(Listed(self.kind, []))
            threading.Event().wait()
        retrying = Retrying(retry=retry_if_result(lambda asked: asked is not None), wait=self._pause)
        with closing(self._connection):
            while True:
                retrying(self._attempt)

    def _pause(self, state: RetryCallState) -> float:
        asked: float = state.outcome.result() if state.outcome else 0
        return max(0, min(asked, MAX_RETRY_AFTER)) + (SLOW_BACK_OFF if self._absent else BACK_OFF)(state)

    def _attempt(self) -> float | None:
        """None if it worked, else the pause that the server asked for.

        An exception that tenacity held on to would keep its frames alive, and with them half a list.
        """
        try:
            if self._version and self._interrupted:
                self._check_history()
            if not self._version:
                self._list()
            self._watch()
        except ApiError as error:
            self._failed(error)
            return error.retry_after
        return None

    def _check_history(self) -> None:
        """After etcd is restored from a backup, a watch from a future version hears nothing."""
        now = self._collection.peek().metadata.resource_version
        if now.isdecimal() and self._version.isdecimal() and int(now) < int(self._version):
            log.warning("the cluster's %ss went back in time, as after a restore; listing again", self.kind)
            self._version = ""

    def _list(self) -> None:
        objects, self._version = self._collection.read(lambda _: self._alive())
        self._listed, self._absent = True, False
        self._emit(Listed(self.kind, objects))

    def _watch(self) -> None:
        seconds = random.randint(*WATCH_SECONDS)
        request = self._collection.request(
            "watch",
            watch="true",
            allowWatchBookmarks="true",
            resourceVersion=self._version,
            timeoutSeconds=seconds,
        )
        self._connection.send(request._replace(timeout=seconds + GRACE))
        chunks = self._connection.stream()
        next(chunks)
        self._alive()
        if not self._flapping:
            self._client.outage.recovered(self.kind)
        self._interrupted, self._flapping = False, True
        began = time.monotonic()
        try:
            self._follow(chunks)
        except ApiError as error:
            if (self._flapping and time.monotonic() - began < STEADY) or error.retry_after:
                raise
            self._flapping = False
            self._failed(error)
            time.sleep(random.uniform(0.05, 0.25))  # every node lost this server at the same moment
            return
        if self._flapping and time.monotonic() - began < STEADY:
            raise ApiError(f"{self._client.url} closes watches at once: check any proxy in front of it")
        self._working()
        if time.monotonic() - began < seconds - 1:  # ended early, as when the server shuts down
            self._interrupted = True
            time.sleep(random.uniform(0.05, 0.25))

    def _follow(self, chunks: Iterator[bytes]) -> None:
        for version, change in changes(self.kind, chunks):
            if change:
                self._emit(change)
            self._version = version
            self._working()

    def _alive(self) -> None:
        self._alive_at = time.monotonic()

    def _working(self) -> None:
        self._alive()
        if self._flapping:
            self._flapping = False
            self._client.outage.recovered(self.kind)

    def _failed(self, error: ApiError) -> None:
        self._connection.close()
        self._interrupted = True
        if error.status == 410 or isinstance(error, Garbled):
            self._version = ""
        if error.status == 410:
            log.info("the API server no longer has the %s changes that kpx missed; listing again", self.kind)
        elif self._can_do_without(error):
            self._do_without(error)
        elif not self._collection.relax(error):
            self._client.outage.failed(self.kind, error)

    def _can_do_without(self, error: ApiError) -> bool:
        if self.kind == "ServiceCIDR":
            return error.status in (403, 404)
        # A Node that was seen is kept: a server that has just started forbids everything for a moment.
        return self.kind == "Node" and error.status == 403 and not self._listed

    def _do_without(self, error: ApiError) -> None:
        self._client.outage.recovered(self.kind)
        self._version = ""
        if self._absent:
            return
        self._absent = True
        if self.kind == "Node":
            log.warning("%s. Until then kpx does not know this node's addresses, zone or pod CIDRs", error)
        else:
            why = error if error.status == 403 else "the cluster has no ServiceCIDR API"
            log.info("%s. Packets to unallocated Service addresses are not dropped", why)
        self._emit(Listed(self.kind, []))
