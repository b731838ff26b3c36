"""Prometheus instruments as plain numbers, which the Python API lets a program read and set."""

import collections
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Generic, Self, TypeVar

import prometheus_client
from prometheus_client import Counter, Gauge
from prometheus_client.samples import Sample

Instrument = Counter | Gauge
K = TypeVar("K")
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


class _Counts(dict[K, int]):
    instruments: Mapping[K, Instrument]

    def __setitem__(self, key: K, value: int) -> None:
        _write(self.instruments[key], value)
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[type, tuple[dict[K, int]]]:
        return dict, (dict(self),)  # a copy must not write to the instruments


class Numbers(Generic[K]):
    """An attribute that stands for an instrument per key. It can be set whole or by key."""

    def __init__(self, instruments: Callable[[Any], Mapping[K, Instrument]]) -> None:
        self._instruments = instruments

    def __get__(self, owner: object, _: type) -> dict[K, int]:
        instruments = {} if owner is None else self._instruments(owner)
        counts = _Counts({key: int(_read(instrument)) for key, instrument in instruments.items()})
        counts.instruments = instruments
        return counts

    def __set__(self, owner: object, values: Mapping[K, int]) -> None:
        for key, instrument in self._instruments(owner).items():
            _write(instrument, values.get(key, 0))


class StatusCounts(collections.Counter[int]):
    """A counter's values by its `code` label."""

    _counter: Counter | None = None  # a copy has none

    @classmethod
    def of(cls, counter: Counter) -> Self:
        counts = cls({int(s.labels["code"]): int(s.value) for s in _samples(counter, "_total")})
        counts._counter = counter
        return counts

    def __setitem__(self, status: int, count: int) -> None:
        if self._counter is not None:
            _write(self._counter.labels(status), count)
        super().__setitem__(status, count)
