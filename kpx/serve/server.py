"""Keeps the right sockets listening: the node's two addresses and every healthCheckNodePort."""

import errno
import logging
import resource
import socket
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from kpx.config.settings import Settings
from kpx.errors import KpxError
from kpx.frontend import HealthCheck
from kpx.net import ANY, Family, family_of, format_address
from kpx.serve import routes
from kpx.serve.health import Health
from kpx.serve.http import Handler, Request, Response
from kpx.serve.loop import Loop
from kpx.serve.metrics import Metrics

log = logging.getLogger(__name__)

RETRY_SECONDS = 2
_SPARE_DESCRIPTORS = 128  # for the watches, netlink and the probes themselves
_IP_FREEBIND = 15  # linux/in.h; it covers IPv6 sockets too


class _Place(NamedTuple):
    host: str
    port: int
    role: str  # "healthz", "metrics" or "healthCheckNodePort"

    @property
    def per_service(self) -> bool:
        return self.role == "healthCheckNodePort"


class Server:
    """Call `listen`, then `run`, which blocks. The other public methods are for any thread."""

    def __init__(self, settings: Settings, health: Health, metrics: Metrics) -> None:
        self._settings, self._health, self._metrics = settings, health, metrics
        self._loop = Loop()
        self._running = True
        self._addresses: tuple[bytes, ...] = tuple(ANY.values())
        self._port_of: dict[str, int] = {}
        self._claims: dict[int, dict[str, HealthCheck]] = {}  # the first claim to a port holds it
        self._places: dict[int, dict[_Place, Family]] = {}
        self._listeners: dict[_Place, socket.socket] = {}
        self._unbound: dict[_Place, Handler] = {}
        self._retry_at = 0.0

    def set_health_checks(self, changes: dict[str, HealthCheck | None]) -> None:
        """By Service id; None removes one. Services that are not named stay as they are."""
        if changes:
            self._loop.call(partial(self._change_checks, dict(changes)))

    def set_addresses(self, addresses: tuple[bytes, ...] | None) -> None:
        """Where healthCheckNodePorts listen. None is every address."""
        self._loop.call(
            partial(self._change_addresses, tuple(ANY.values()) if addresses is None else addresses)
        )

    def stop(self) -> None:
        self._loop.call(partial(setattr, self, "_running", False))

    def listen(self) -> None:
        """Bind the node's two addresses. From here on a probe waits for `run`, and is not refused."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        settings = self._settings
        try:
            if settings.healthz_address:
                probes = partial(routes.node_health, self._health, self._metrics)
                self._open(_Place(*settings.healthz_address, "healthz"), probes)
            if settings.metrics_address:
                monitoring = partial(routes.monitoring, settings, self._metrics)
                self._open(_Place(*settings.metrics_address, "metrics"), monitoring)
        except KpxError:
            self._close_all()
            raise

    def run(self) -> None:
        try:
            while self._running:
                self._loop.turn(RETRY_SECONDS / 2 if self._unbound else None)
                if self._unbound and time.monotonic() >= self._retry_at:
                    self._retry_at = time.monotonic() + RETRY_SECONDS
                    for place, handler in list(self._unbound.items()):
                        self._open(place, handler)
        finally:
            self._close_all()

    def _close_all(self) -> None:
        for place in list(self._listeners):
            self._close(place)
        self._loop.close()

    def _change_checks(self, changes: dict[str, HealthCheck | None]) -> None:
        touched = set()
        for service, check in changes.items():
            old = self._port_of.pop(service, None)
            if old is not None and (check is None or check.port != old):
                del self._claims[old][service]
                touched.add(old)
            if check is not None:
                self._port_of[service] = check.port
                self._claims.setdefault(check.port, {})[service] = check
                touched.add(check.port)
        for port in touched:
            self._settle(port)

    def _change_addresses(self, addresses: tuple[bytes, ...]) -> None:
        if addresses != self._addresses:
            self._addresses = addresses
            for port in list(self._claims):
                self._settle(port)

    def _settle(self, port: int) -> None:
        """A socket that is still wanted stays open, so a port that changes hands refuses no probe."""
        holder = next(iter(self._claims[port].values()), None)
        wanted = {
            _Place(format_address(address), port, "healthCheckNodePort"): family_of(address)
            for address in self._addresses
            if holder and family_of(address) in holder.local_endpoints
        }
        current = self._places.pop(port, {})
        for place in current.keys() - wanted.keys():
            self._close(place)
        for place in wanted.keys() - current.keys():
            self._open(place, partial(self._service_health, port, wanted[place]))
        if holder:
            self._places[port] = wanted
        else:
            del self._claims[port]

    def _service_health(self, port: int, family: Family, request: Request) -> Response:
        for service, check in self._claims.get(port, {}).items():
            local = check.local_endpoints.get(family, 0)
            return routes.service_health(service, local, self._health.serves(service))
        return Response.plain(503)  # the Service went while this client was connected

    def _open(self, place: _Place, handler: Handler) -> None:
        try:
            listener = _listen(place)
        except OSError as error:
            self._failed(place, handler, error)
            return
        self._listeners[place] = listener
        self._loop.add(listener, handler)
        if self._unbound.pop(place, None):
            log.info("now listening on %s for %s", routes.host_and_port(place[:2]), place.role)

    def _failed(self, place: _Place, handler: Handler, error: OSError) -> None:
        if place.per_service and error.errno == errno.EAFNOSUPPORT:
            return  # a kernel without IPv6
        user = f"{place.role} of {next(iter(self._claims[place.port]))}" if place.per_service else place.role
        problem = f"cannot listen on {routes.host_and_port(place[:2])} for {user}: {error.strerror}"
        if self._settings.bind_hard_fail and not place.per_service:
            raise KpxError(f"{problem}; stop what holds it, or change --{place.role}-bind-address")
        if place not in self._unbound:
            log.warning("%s; trying again every %d s", problem, RETRY_SECONDS)
        self._unbound[place] = handler

    def _close(self, place: _Place) -> None:
        self._unbound.pop(place, None)
        if listener := self._listeners.pop(place, None):
            self._loop.remove(listener)


def _listen(place: _Place) -> socket.socket:
    if place.per_service or place.host not in ("0.0.0.0", "::"):
        return _bind(place.host, place)
    try:
        return _bind("::", place)  # to kube-proxy either wildcard means both families
    except OSError as error:
        if error.errno != errno.EAFNOSUPPORT:
            raise
        return _bind("0.0.0.0", place)


def _bind(host: str, place: _Place) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if ":" in host:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, place.per_service)
        if place.per_service:
            if listener.fileno() + _SPARE_DESCRIPTORS > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
                raise OSError(errno.EMFILE, "too many open files; raise the limit (ulimit -n)")
            listener.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)  # the address may not be up yet
        listener.bind((host, place.port))
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
    except OSError:
        listener.close()
        raise
    return listener
