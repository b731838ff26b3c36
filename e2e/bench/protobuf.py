"""The benchmark's objects in Kubernetes' protobuf, as controllers send them and etcd holds them.

Field numbers are from the generated.proto files of k8s.io/api and k8s.io/apimachinery.
"""

from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any

import msgspec

from e2e.lab.api import Object

MEDIA_TYPE = "application/vnd.kubernetes.protobuf"

Encoder = Callable[[Any], bytes]
Field = int | tuple[int, Encoder]


@cache
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(int(value))
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _map(entry: tuple[str, str]) -> bytes:
    return _field(1, entry[0]) + _field(2, entry[1])


def _message(**fields: Field) -> Encoder:
    def encode_message(message: Object) -> bytes:
        parts = []
        for name, value in message.items():
            field = fields[name]
            number, inner = (field, None) if isinstance(field, int) else field
            for item in value.items() if inner is _map else value if isinstance(value, list) else (value,):
                parts.append(_field(number, inner(item) if inner else item))
        return b"".join(parts)

    return encode_message


def _time(text: str) -> bytes:
    return _field(1, int(datetime.fromisoformat(text).timestamp()))


_METADATA = _message(
    name=1,
    generateName=2,
    namespace=3,
    uid=5,
    generation=7,
    creationTimestamp=(8, _time),
    labels=(11, _map),
    annotations=(12, _map),
    ownerReferences=(13, _message(kind=1, name=3, uid=4, apiVersion=5, controller=6, blockOwnerDeletion=7)),
    managedFields=(
        17,
        _message(
            manager=1,
            operation=2,
            apiVersion=3,
            time=(4, _time),
            fieldsType=6,
            fieldsV1=(7, lambda fields: _field(1, msgspec.json.encode(fields))),
        ),
    ),
)
_SPEC = _message(
    ports=(1, _message(name=1, protocol=2, port=3, targetPort=(4, lambda port: _field(2, port)))),
    selector=(2, _map),
    clusterIP=3,
    type=4,
    sessionAffinity=7,
    sessionAffinityConfig=(14, _message(clientIP=(1, _message(timeoutSeconds=1)))),
    ipFamilyPolicy=17,
    clusterIPs=18,
    ipFamilies=19,
    internalTrafficPolicy=22,
)
_ENDPOINT = _message(
    addresses=1,
    conditions=(2, _message(ready=1, serving=2, terminating=3)),
    targetRef=(4, _message(kind=1, namespace=2, name=3, uid=4)),
    nodeName=6,
    zone=7,
)
_KINDS = {
    "Service": _message(metadata=(1, _METADATA), spec=(2, _SPEC)),
    "EndpointSlice": _message(
        metadata=(1, _METADATA),
        endpoints=(2, _ENDPOINT),
        ports=(3, _message(name=1, protocol=2, port=3)),
        addressType=4,
    ),
}


def encode(manifest: Object) -> bytes:
    body = dict(manifest)
    version, kind = body.pop("apiVersion"), body.pop("kind")
    return b"k8s\0" + _field(1, _map((version, kind))) + _field(2, _KINDS[kind](body))
