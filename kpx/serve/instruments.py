"""Prometheus instruments as plain numbers, which the Python API lets a program read and set."""

import collections
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from itertools import pairwise
from typing import Any, Generic, Self, TypeVar

import prometheus_client
from prometheus_client import Counter, Gauge
from prometheus_client.samples import Sample

Instrument = Counter | Gauge
K = TypeVar("K")
V = TypeVar("V")
N = TypeVar("N", int, float)


def _samples(instrument: Instrument | prometheus_client.Histogram, suffix: str = "") -> list[Sample]:
    return [sample for sample in next(iter(instrument.collect())).samples if sample.name.endswith(suffix)]


def _read(instrument: Instrument) -> float:
    return _samples(instrument)[0].value


def _write(instrument: Instrument, value: float) -> None:
    if isinstance(instrument, Gauge):
        instrument.set(value)
    elif (step := value - _read(instrument)) >= 0:
        instrument.inc(step)
    else:
        instrument.reset()
        instrument.inc(value)


class Histogram(prometheus_client.Histogram):
    @property
    def bounds(self) -> tuple[float, ...]:
        return tuple(float(sample.labels["le"]) for sample in _samples(self, "_bucket")[:-1])

    @property
    def counts(self) -> list[int]:
        """For each bucket alone. The last has no upper bound."""
        running = [0, *(int(sample.value) for sample in _samples(self, "_bucket"))]
        return [up_to - below for below, up_to in pairwise(running)]

    @property
    def total(self) -> float:
        return _samples(self, "_sum")[0].value


class Number(Generic[N]):
    """An attribute that stands for instruments with one value between them."""

    def __init__(self, kind: type[N], instruments: Callable[[Any], Sequence[Instrument]]) -> None:
        self._kind: type[N] = kind
        self._instruments = instruments

    def __get__(self, owner: object, _: type) -> N:
        return self._kind(0 if owner is None else _read(self._instruments(owner)[0]))

    def __set__(self, owner: object, value: N) -> None:
        for instrument in self._instruments(owner):
            _write(instrument, value)


class Snapshot(dict[K, V]):
    """The values of one moment. Every change to it is passed to `write`, with None for a key that went.

    A dict's own methods bypass `__setitem__` and `__delitem__`, so each is put in terms of those.
    """

    write: Callable[[K, V | None], None] | None = None  # a copy has none

    @classmethod
    def of(cls, values: Mapping[K, V], write: Callable[[K, V | None], None]) -> Self:
        snapshot = cls(values)
        snapshot.write = write
        return snapshot

    def __setitem__(self, key: K, value: V) -> None:
        if self.write:
            self.write(key, value)
        super().__setitem__(key, value)

    def __delitem__(self, key: K) -> None:
        super().__delitem__(key)
        if self.write:
            self.write(key, None)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return dict, (dict(self),)

    def __ior__(self, values: Any) -> Self:  # type: ignore[override,misc]
        self.update(values)
        return self

    update: Callable[..., None] = MutableMapping.update
    clear = MutableMapping.clear

    # MutableMapping's other methods would take a Counter's 0 for a value, or pop the oldest key.

    def setdefault(self, key: K, default: Any = None) -> V:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: K, *default: Any) -> Any:
        value = dict(self).pop(key, *default)
        if key in self:
            del self[key]
        return value

    def popitem(self) -> tuple[K, V]:
        key, value = dict(self).popitem()
        del self[key]
        return key, value


class Numbers(Generic[K]):
    """An attribute that stands for an instrument per key. It can be set whole or by key."""

    def __init__(self, instruments: Callable[[Any], Mapping[K, Instrument]]) -> None:
        self._instruments = instruments

    def __get__(self, owner: object, _: type) -> dict[K, int]:
        instruments = {} if owner is None else self._instruments(owner)
        values = {key: int(_read(instrument)) for key, instrument in instruments.items()}
        return Snapshot.of(values, lambda key, value: _write(instruments[key], value or 0))

    def __set__(self, owner: object, values: Mapping[K, int]) -> None:
        for key, instrument in self._instruments(owner).items():
            _write(instrument, values.get(key, 0))


class StatusCounts(collections.Counter[int], Snapshot[int, int]):
    """A counter's values by its `code` label."""

    @classmethod
    def read(cls, counter: Counter) -> Self:
        def write(status: int, count: int | None) -> None:
            if count is None:
                counter.remove(status)
            else:
                _write(counter.labels(status), count)

        return cls.of({int(s.labels["code"]): int(s.value) for s in _samples(counter, "_total")}, write)
