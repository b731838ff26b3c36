"""HTTP requests to the API server. Every failure is an ApiError that names its remedy.

Built on http.client: importing `kubernetes` would be a large part of a cold start, and double its memory.
"""

import http.client
import ssl
import threading
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from kpx import __version__
from kpx.kube.credentials import Credentials
from kpx.kube.failures import ApiError, Outage, Status, refusal
from kpx.kube.kubeconfig import Access, find_access
from kpx.kube.route import Route, Url, proxy_for

REQUEST_TIMEOUT = 45  # seconds without a byte
MAX_BODY_BYTES = 1 << 30


class Request(NamedTuple):
    action: str  # in RBAC's words, for messages: "list services"
    path: str
    query: Mapping[str, str | int] = {}
    method: str = "GET"
    body: object = None
    timeout: float = REQUEST_TIMEOUT


def connect(kubeconfig: str, master: str, context: str = "") -> "Client":
    """Reads the configuration and opens no connection."""
    return Client(find_access(kubeconfig, master, context))


class Client:
    """Safe to share between threads."""

    def __init__(self, access: Access) -> None:
        cluster = access.cluster
        self.url = Url.parse(cluster.server or "", "the API server's address", "https", "http")
        self.tls_name = cluster.tls_server_name or self.url.host
        self.compress = not (self.url.loopback or cluster.disable_compression)
        self.route = Route(self.url, proxy_for(self.url, cluster.proxy_url))
        self.credentials = Credentials(access)
        self.namespace = access.namespace
        self.outage = Outage()
        self._answers: Counter[str] = Counter()
        self._lock = threading.Lock()

    def targets(self) -> tuple[bytes, ...]:
        """Where connections go (a proxy, if there is one). Only the first call may wait for DNS."""
        return self.route.targets()

    def requests(self) -> dict[tuple[str, str], int]:
        """Counts by status code and host, labelled as in client-go's rest_client_requests_total."""
        with self._lock:
            return {(code, self.url.authority): count for code, count in self._answers.items()}

    def count(self, code: str) -> None:
        with self._lock:
            self._answers[code] += 1

    def call(self, request: Request) -> bytes:
        """One request on a connection of its own."""
        with closing(Connection(self)) as connection:
            connection.send(request)
            return connection.read()


class Connection:
    """One thread's kept-alive connection. Sending and reading are apart, so work can go in between."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._http = http.client.HTTPConnection(client.url.host, client.url.port)
        self._http.auto_open = 0
        self._response: http.client.HTTPResponse | None = None
        self._request = Request("", "")
        self._reused = False

    def close(self) -> None:
        if self._response:
            self._response.close()
        self._http.close()

    def send(self, request: Request) -> None:
        self._request, self._reused = request, self._http.sock is not None
        with self._explained():
            try:
                self._transmit()
            except (ConnectionError, ssl.SSLEOFError):
                if not self._reused:
                    raise
                self._resend()

    def read(self) -> bytes:
        with self._explained():
            return _body(self._answer())

    def stream(self) -> Iterator[bytes]:
        """Yields b"" once the server has accepted the request, then bytes the moment they arrive."""
        with self._explained():
            response = self._answer()
            yield b""
            while data := response.read1(1 << 16):
                yield data
            response.close()

    def _transmit(self) -> None:
        client, request, link = self._client, self._request, self._http
        secure = client.url.scheme == "https"
        # As in client-go, credentials never travel in the clear.
        headers = client.credentials.headers() if secure else []
        if link.sock is None:
            context = client.credentials.context() if secure else None
            sock = client.route.dial()
            link.sock = context.wrap_socket(sock, server_hostname=client.tls_name) if context else sock
        link.sock.settimeout(request.timeout)
        headers += [("Accept", "application/json"), ("User-Agent", f"kpx/{__version__}")]
        if client.compress and "watch" not in request.query:
            headers.append(("Accept-Encoding", "gzip"))
        body = None if request.body is None else msgspec.json.encode(request.body)
        if body:
            kind = "merge-patch+json" if request.method == "PATCH" else "json"
            headers += [("Content-Type", f"application/{kind}"), ("Content-Length", str(len(body)))]
        query = f"?{urlencode(request.query)}" if request.query else ""
        link.putrequest(request.method, client.url.path + request.path + query, skip_accept_encoding=True)
        for name, value in headers:
            link.putheader(name, value.encode())
        link.endheaders(body)

    def _resend(self) -> None:
        self.close()
        self._reused = False
        self._transmit()

    def _answer(self) -> http.client.HTTPResponse:
        try:
            self._response = self._http.getresponse()
        except (ConnectionError, ssl.SSLEOFError):
            if not self._reused:
                raise
            self._resend()  # the server may close an idle connection at any time
            self._response = self._http.getresponse()
        if self._response.status == 401:  # the credentials may have rotated since they were read
            self._client.credentials.rejected()
            self._resend()
            self._response = self._http.getresponse()
        response = self._response
        self._client.count(str(response.status))
        if response.status < 300:
            return response
        raise self._refusal(response)

    def _refusal(self, response: http.client.HTTPResponse) -> ApiError:
        status = Status.parse(_body(response))
        status.code = response.status
        error = refusal(status, str(self._client.url), self._request.action)
        wait = response.getheader("Retry-After", "")
        if wait.isdecimal() and len(wait) < 10:
            error.retry_after = int(wait)
        return error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        server = self._client.url
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            self.close()
            self._client.count("<error>")
            raise ApiError(
                f"cannot verify the certificate of {server} ({error.verify_message}): "
                "check the kubeconfig's certificate-authority and tls-server-name"
            ) from None
        except (OSError, ValueError, http.client.HTTPException, zlib.error) as error:
            self.close()
            self._client.count("<error>")
            raise ApiError(
                f"cannot reach the API server at {server} ({_cause(error)}): "
                "check that it is up, and the address in --kubeconfig or --master"
            ) from None
        except BaseException:
            self.close()
            raise


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it went silent"
    if isinstance(error, http.client.IncompleteRead):
        return "the answer was cut short"
    return (getattr(error, "strerror", None) or str(error))[:200]


def _body(response: http.client.HTTPResponse) -> bytes:
    if (response.length or 0) > MAX_BODY_BYTES:
        raise ValueError(f"the answer is larger than {MAX_BODY_BYTES >> 20} MiB")
    data = response.read()
    return zlib.decompress(data, wbits=31) if response.getheader("Content-Encoding") == "gzip" else data
