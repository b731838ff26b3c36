"""The types of settings. Each reads a value as the file holds it, and raises ValueError with the remedy."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import durationpy

from kpx.net import Cidr, format_address, parse_address

_NODE_PORT_KEYWORDS = {"all": ["0.0.0.0/0", "::/0"], "localhost": ["127.0.0.0/8", "::1/128"], "primary": []}
_INT32 = 2**31 - 1
_UNQUOTE = "; remove the quotes"
_BOOLEANS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "False", "FALSE"), False
)


def _last(texts: Sequence[str]) -> Any:
    return texts[-1]


class Type(NamedTuple):
    name: str
    read: Callable[[Any], Any]
    from_flag: Callable[[Sequence[str]], Any] = _last  # every use of the flag, into the file's form
    choices: tuple[str, ...] = ()


def _refuse(value: Any, wanted: str) -> ValueError:
    return ValueError(f"{repr(value)[:64]} is not {wanted}")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _refuse(value, "text; put it in quotes")
    return value


def _expanded(value: Any) -> str:
    text = _text(value).strip()
    if "$(" in text:
        raise ValueError(f"{text[:64]} was not expanded: set that variable in the container's env")
    return text


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _refuse(value, "true or false" + _UNQUOTE * (value in ("true", "false")))
    return value


def _go_integer(texts: Sequence[str]) -> int | str:
    try:
        return int(texts[-1], 8 if re.fullmatch("[-+]?0[0-9]+", texts[-1]) else 0)
    except ValueError:
        return texts[-1]


def integer(low: int = 0, high: int = _INT32) -> Type:
    def read(value: Any) -> int:
        if type(value) is not int or not low <= value <= high:
            quoted = isinstance(value, str) and bool(re.fullmatch("-?[0-9]{1,10}", value))
            raise _refuse(value, f"a whole number from {low} to {high}" + _UNQUOTE * quoted)
        return value

    return Type("N", read, _go_integer)


def choice(*names: str) -> Type:
    def read(value: Any) -> Any:
        if value != "" and value not in names:
            raise _refuse(value, f"one of {', '.join(names)}")
        return value

    return Type("|".join(names), read, choices=names)


def _duration(value: Any) -> float:
    seconds = -1.0
    # durationpy has days, weeks, months and years too. Go has not, and 5mm is more likely a slip than months.
    if type(value) in (str, int) and not re.search("[dwy]|mm", str(value)):
        with suppress(ValueError):
            seconds = durationpy.from_str(str(value)).total_seconds()
    if seconds < 0:
        raise _refuse(value, "a duration such as 500ms, 30s or 1h30m")
    if seconds > _INT32:
        raise _refuse(value, "under 68 years")
    return seconds


def format_duration(seconds: float) -> str:
    """As Go prints it, which is 1h0m0s where durationpy gives 1h."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:.6f}".rstrip("0").rstrip(".") + "ms"
    minutes, rest = divmod(seconds, 60)
    hours, minutes = divmod(int(minutes), 60)
    head = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return head + f"{rest:.6f}".rstrip("0").rstrip(".") + "s"


def _period(value: Any) -> float:
    if not (seconds := _duration(value)):
        raise _refuse(value, "longer than 0s")
    return seconds


def _cidrs(value: Any) -> tuple[Cidr, ...]:
    if not isinstance(value, list):
        raise _refuse(value, "a list such as [10.0.0.0/8]")
    return tuple(Cidr.parse(_text(item)) for item in value)


def _cidr_pair(value: Any) -> tuple[Cidr, ...]:
    cidrs = _cidrs(value.split(",")) if _text(value).strip() else ()
    if len({cidr.family for cidr in cidrs}) < len(cidrs):
        raise _refuse(value, "one CIDR, or one of each IP family")
    return cidrs


class NodePortAddresses(NamedTuple):
    cidrs: tuple[Cidr, ...]
    primary: bool


def _node_port_addresses(value: Any) -> NodePortAddresses:
    if not isinstance(value, list):
        raise _refuse(value, "a list such as [primary] or [10.0.0.0/8]")
    try:
        cidrs = _cidrs([text for item in value for text in _NODE_PORT_KEYWORDS.get(_text(item), [item])])
    except ValueError as error:
        raise ValueError(f"{error}, or one of {', '.join(_NODE_PORT_KEYWORDS)}") from None
    return NodePortAddresses(tuple(dict.fromkeys(cidrs)), "primary" in value)


def _gates(value: Any) -> dict[str, bool]:
    if not isinstance(value, dict):
        raise _refuse(value, "a mapping such as {AllowServiceExternalIPs: false}")
    for name, enabled in value.items():
        try:
            _boolean(enabled)
        except ValueError as error:
            raise ValueError(f"{name[:64]}: {error}") from None
    return value


def _gate_flags(texts: Sequence[str]) -> dict[str, Any]:
    pairs = (item.partition("=") for item in _commas(texts))
    return {name.strip(): _BOOLEANS.get(text.strip(), text) for name, _, text in pairs}


def _commas(texts: Sequence[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def host_port(default_port: int) -> Type:
    def read(value: Any) -> tuple[str, int] | None:
        if not _text(value):
            return None
        match = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):([0-9]{1,5})", value)
        host, port = (match[1] or match[2] or "0.0.0.0", int(match[3])) if match else (value, default_port)
        try:
            if 0 < port < 65536:
                return format_address(parse_address(host)), port
        except ValueError:
            pass
        raise _refuse(value, f"an IP address and port such as 0.0.0.0:{default_port} or [::]:{default_port}")

    return Type("IP:PORT", read)


def matching(name: str, pattern: str, wanted: str) -> Type:
    def read(value: Any) -> str:
        if _text(value) and not re.fullmatch(pattern, value, re.ASCII):
            raise _refuse(value, wanted)
        return _text(value)

    return Type(name, read)


TEXT = Type("TEXT", _text)
PATH = Type("FILE", _text)
URL = Type("URL", _expanded)
NODE_NAME = Type("NAME", lambda value: _expanded(value).lower())
BOOLEAN = Type("", _boolean, lambda texts: _BOOLEANS.get(texts[-1], texts[-1]))
DURATION = Type("DURATION", _duration)
PERIOD = Type("DURATION", _period)
ADDRESS = Type("IP", lambda value: parse_address(_text(value) or "0.0.0.0"))
CIDRS = Type("CIDRS", _cidrs, _commas)
CIDR_PAIR = Type("CIDRS", _cidr_pair)
NODE_PORT_ADDRESSES = Type("CIDRS", _node_port_addresses, _commas, tuple(_NODE_PORT_KEYWORDS))
GATES = Type("NAME=BOOL,...", _gates, _gate_flags)
INTERFACE = matching("NAME", r"[\w.@+=-]{1,15}", "an interface name: at most 15 letters, digits or ._-@+=")
ANYTHING = Type("VALUE", lambda value: value)
