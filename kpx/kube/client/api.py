"""Requests to the API server. Every failure is an ApiError that names its remedy."""

import http.client
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec
from urllib3 import BaseHTTPResponse, HTTPHeaderDict
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError, ReadTimeoutError

from kpx import __version__
from kpx.kube.client.credentials import Credentials
from kpx.kube.client.failures import ApiError, ApiStatus, refusal
from kpx.kube.client.kubeconfig import find_access
from kpx.kube.client.transport import Transport
from kpx.kube.objects.protobuf import MEDIA_TYPE

REQUEST_TIMEOUT = 45  # seconds without a byte
MAX_BODY_BYTES = 1 << 30
CHUNK = 1 << 16  # a larger one would get fresh pages from the kernel each time

Headers = list[tuple[str, str]]
# The method, the status code or "<error>", the host, and the seconds until the answer began.
Observer = Callable[[str, str, str, float], None]


class Request(NamedTuple):
    action: str  # in RBAC's words, for messages: "list services"
    path: str
    query: Mapping[str, str | int] = {}
    method: str = "GET"
    body: object = None
    timeout: float = REQUEST_TIMEOUT
    protobuf: bool = False  # preferred; a server may still answer in JSON

    @property
    def target(self) -> str:
        return self.path + (f"?{urlencode(self.query)}" if self.query else "")


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by their names in lower case
    chunks: Iterator[bytes]  # a watch's come the moment they arrive


class Connection:
    """It connects when it is needed, and again after `close`. Failures are those of sockets and urllib3."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._http: HTTPConnection | None = None
        self._answer: BaseHTTPResponse | None = None

    def send(self, request: Request, given: Headers) -> Answer:
        http = self._http = self._http or self._transport.connect()
        http.timeout = request.timeout
        headers = HTTPHeaderDict()
        for name, value in given:
            headers.add(name, value.encode().decode("latin-1"))
        if body := None if request.body is None else msgspec.json.encode(request.body):
            headers["Content-Type"] = f"application/{'merge-patch+' * (request.method == 'PATCH')}json"
        target = self._transport.url.path + request.target
        http.request(request.method, target, body, headers, preload_content=False)
        answer = self._answer = http.getresponse()
        read = answer.read1 if "watch" in request.query else answer.read
        return Answer(answer.status, answer.headers, iter(lambda: read(CHUNK, decode_content=True), b""))

    def close(self) -> None:
        if self._answer:
            self._answer.close()
        if self._http:
            self._http.close()
        self._answer = self._http = None


class Response(NamedTuple):
    protobuf: bool
    chunks: Iterator[bytes]

    def read(self, limit: int = MAX_BODY_BYTES) -> bytes:
        body = bytearray()
        for chunk in self.chunks:
            body += chunk
            if len(body) > limit:
                raise ApiError(f"the API server's answer is larger than {limit >> 20} MiB")
        return bytes(body)


def connect(
    kubeconfig: str, master: str, context: str = "", on_request: Observer = lambda *_: None
) -> "Client":
    """Reads the configuration and opens no connection."""
    return Client(Credentials(find_access(kubeconfig, master, context)), on_request)


class Client:
    """Safe to share between threads."""

    def __init__(self, credentials: Credentials, on_request: Observer = lambda *_: None) -> None:
        self._credentials, self.transport = credentials, Transport(credentials)
        self.url = self.transport.url
        self._on_request = on_request
        self._compress = not (self.url.loopback or credentials.access.cluster.disable_compression)

    def targets(self) -> tuple[bytes, ...]:
        """Where connections go (a proxy, if there is one). Only the first call may wait for DNS."""
        return self.transport.resolver.targets()

    def remember(self, targets: Iterable[bytes]) -> None:
        """Where an earlier run connected. It serves until the name resolves, which old rules may prevent."""
        self.transport.resolver.remember(targets)

    def call(self, request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
        with self.open(request) as response:
            return response.read(limit)

    @contextmanager
    def open(self, request: Request, kept: Connection | None = None) -> Iterator[Response]:
        """An answer whose body is yet to be read. A `kept` connection stays open if all goes well."""
        connection = kept or Connection(self.transport)
        try:
            try:
                response = self._attempt(connection, request)
            except ApiError as error:
                if error.status != 401 or not self._credentials.rejected():
                    raise
                connection.close()
                response = self._attempt(connection, request)
            yield response
        except BaseException:
            connection.close()
            raise
        if not kept:
            connection.close()

    def messages(self, request: Request, protocol: str, silence: float | None) -> Iterator[bytes]:
        """What a WebSocket receives until it is closed, or is silent for so many seconds."""
        import websocket

        headers = [f"{name}: {value}" for name, value in self._identity()]
        url = f"ws://{self.url.authority}{self.url.path}{request.target}"
        with self._explained(), closing(self.transport.connect()) as connection:
            connection.sock.settimeout(request.timeout)
            link = websocket.WebSocket()
            try:
                link.connect(
                    url, socket=connection.sock, header=headers, subprotocols=[protocol], redirect_limit=0
                )
                link.settimeout(silence)
                while (frame := link.recv_data())[0] != websocket.ABNF.OPCODE_CLOSE:
                    yield frame[1]
            except websocket.WebSocketBadStatusException as error:
                status = ApiStatus.parse(error.resp_body or b"")
                raise refusal(status, str(self.url), request.action, error.status_code) from None
            except websocket.WebSocketConnectionClosedException:
                return
            except websocket.WebSocketTimeoutException:
                raise TimeoutError from None
            except websocket.WebSocketException as error:
                raise ApiError(f"the WebSocket to {self.url} failed: {error}") from None

    def _identity(self) -> Headers:
        # As in client-go, credentials never travel in the clear.
        headers = self._credentials.headers() if self.url.scheme == "https" else []
        return [*headers, ("User-Agent", f"kpx/{__version__}")]

    def _attempt(self, connection: Connection, request: Request) -> Response:
        headers = self._identity()
        headers.append(
            ("Accept", f"{MEDIA_TYPE}, application/json" if request.protobuf else "application/json")
        )
        if self._compress and "watch" not in request.query:
            headers.append(("Accept-Encoding", "gzip"))
        began, code = time.monotonic(), 0
        try:
            with self._explained():
                code, told, chunks = connection.send(request, headers)
        finally:
            self._on_request(
                request.method, str(code or "<error>"), self.url.authority, time.monotonic() - began
            )
        response = Response(told.get("content-type", "").startswith(MEDIA_TYPE), self._read(chunks))
        if code < 300:
            return response
        body = b""
        with suppress(ApiError):  # the code says enough
            body = response.read(CHUNK)
        error = refusal(ApiStatus.parse(body), str(self.url), request.action, code)
        if (pause := told.get("retry-after", "")).isdecimal() and len(pause) < 10:
            error.retry_after = int(pause)
        raise error

    def _read(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        with self._explained():
            yield from chunks

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise ApiError(
                f"cannot verify the certificate of {self.url} ({error.verify_message}): "
                "check the kubeconfig's certificate-authority and tls-server-name"
            ) from None
        except (OSError, ValueError, HTTPError, http.client.HTTPException) as error:
            failure = ApiError(
                f"cannot reach the API server at {self.url} ({_cause(error)}): "
                "check that it is up, and the address in --kubeconfig or --master"
            )
            failure.timed_out = isinstance(error, TimeoutError | ReadTimeoutError)
            raise failure from None


def _cause(error: BaseException) -> str:
    if isinstance(error, TimeoutError | ReadTimeoutError):
        return "it went silent"
    if isinstance(error, http.client.IncompleteRead):
        return "the answer was cut short"
    if isinstance(error, HTTPError) and error.__cause__:
        return _cause(error.__cause__)
    return (getattr(error, "strerror", None) or str(error))[:200]
