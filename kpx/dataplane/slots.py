"""A pool as a table of slots: the kernel picks a slot, so a target's share is its number of slots."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import chain, compress, count, repeat
from math import gcd
from weakref import WeakValueDictionary

from msgspec import Struct

from kpx.frontend import HASHING, Frontend, Pool, Scheduler, slot_count

_MAGLEV_CAP_PERCENT = 110


def is_hashed(scheduler: Scheduler | None, pool: Pool) -> bool:
    return scheduler in HASHING and len(pool.targets) > 1


def table(scheduler: Scheduler | None, pool: Pool) -> Sequence[bytes]:
    if is_hashed(scheduler, pool):
        return _maglev(pool) if scheduler == Scheduler.MAGLEV else _source_hash(pool)
    if pool.weights is None:
        return pool.targets
    return (_interleave if scheduler == Scheduler.ROUND_ROBIN else _repeat)(pool.targets, _counts(pool))


def is_sorted(scheduler: Scheduler | None, pool: Pool) -> bool:
    """Whether its table is sorted because any order of the slots would do."""
    return not (is_hashed(scheduler, pool) or (pool.weights and scheduler == Scheduler.ROUND_ROBIN))


def shares(scheduler: Scheduler | None, pool: Pool) -> dict[bytes, float]:
    slots = table(scheduler, pool)
    return {target: held / len(slots) for target, held in Counter(slots).items()}


def lowest_terms(weights: Sequence[int]) -> list[int]:
    unit = gcd(*weights)
    return [weight // unit for weight in weights]


def apportion(weights: Sequence[int], total: int) -> list[int]:
    """Whole numbers in proportion to the weights that add up to `total`, none below 1."""
    whole = sum(weights)
    counts = [max(1, weight * total // whole) for weight in weights]
    by_need = sorted(range(len(weights)), key=lambda i: counts[i] * whole - weights[i] * total)
    spare = total - sum(counts)
    for i in by_need[: max(spare, 0)]:
        counts[i] += 1
    while spare < 0 and (rich := [i for i in reversed(by_need) if counts[i] > 1][:-spare]):
        for i in rich:
            counts[i] -= 1
        spare += len(rich)
    return counts


def keep_places(
    old: Sequence[bytes], gone: Sequence[bytes], new: Sequence[bytes]
) -> tuple[list[bytes], list[int]]:
    """The table after that change with as few slots written as possible, and those slots."""
    leaving, vacated, size = Counter(gone), set(), len(old) - len(gone) + len(new)
    for slot in compress(count(), map(leaving.__contains__, old)) if gone else ():
        if leaving[old[slot]]:
            leaving[old[slot]] -= 1
            vacated.add(slot)
    homeless = [*new, *(old[slot] for slot in range(size, len(old)) if slot not in vacated)]
    written = [*sorted(slot for slot in vacated if slot < size), *range(len(old), size)]
    order = [*old[:size], *[b""] * (size - len(old))]
    for slot, target in zip(written, homeless, strict=True):
        order[slot] = target
    return order, written


def _counts(pool: Pool) -> list[int]:
    exact = lowest_terms(pool.weights or ())
    size = slot_count(None, pool)
    return exact if sum(exact) == size else apportion(exact, size)


def _repeat(targets: Sequence[bytes], counts: Sequence[int]) -> list[bytes]:
    return list(chain.from_iterable(map(repeat, targets, counts)))


def _interleave(targets: Sequence[bytes], counts: Sequence[int]) -> list[bytes]:
    """Spread each target's slots evenly, so that round-robin does not send it a burst."""
    places = [((n + 0.5) / held, t) for t, held in zip(targets, counts, strict=True) for n in range(held)]
    return [target for _, target in sorted(places)]


def _source_hash(pool: Pool) -> list[bytes]:
    size = slot_count(Scheduler.SOURCE_HASH, pool)
    return _repeat(pool.targets, apportion(pool.weights or [1] * len(pool.targets), size))


class _Walker(Struct):
    target: bytes
    slot: int
    step: int
    pace: int  # heavier targets take more turns
    room: int
    credit: int


class _Table(list[bytes]):
    """Unlike a plain list, it can be referred to weakly."""


_maglev_tables: WeakValueDictionary[Pool, _Table] = WeakValueDictionary()  # for as long as any is in use


def unbuilt(frontend: Frontend) -> list[Pool]:
    """The pools for which `table` would have to build a Maglev table."""
    if frontend.scheduler != Scheduler.MAGLEV or frontend.reject:
        return []
    pools = filter(None, (frontend.pool, frontend.inside_pool))
    return [pool for pool in pools if is_hashed(frontend.scheduler, pool) and pool not in _maglev_tables]


def build(pools: Iterable[Pool], tables: list[Sequence[bytes]]) -> Iterator[None]:
    """Add their Maglev tables to the list in short steps, as a large one takes a good part of a second."""
    for pool in pools:
        slots = _Table([b""] * slot_count(Scheduler.MAGLEV, pool))
        yield from _fill(slots, pool)
        tables.append(_maglev_tables.setdefault(pool, slots))


def _maglev(pool: Pool) -> Sequence[bytes]:
    if known := _maglev_tables.get(pool):
        return known
    tables: list[Sequence[bytes]] = []
    for _ in build([pool], tables):
        pass
    return tables[0]


def _fill(slots: list[bytes], pool: Pool) -> Iterator[None]:
    """Each target walks the slots in an order that depends only on its address, and claims those still free.

    The original algorithm walks on until every turn finds a slot. That balances exactly, but removing one of
    50 targets then moves as many other clients as its own. Here a taken slot costs the turn, and a cap
    bounds the imbalance instead.
    """
    size, digests = len(slots), [blake2b(target, digest_size=16).digest() for target in pool.targets]
    starts = [int.from_bytes(digest[:8]) % size for digest in digests]
    steps = [int.from_bytes(digest[8:]) % (size - 1) + 1 for digest in digests]
    weights = pool.weights or (1,) * len(pool.targets)
    whole = sum(weights)
    caps = [-(-size * weight * _MAGLEV_CAP_PERCENT // (100 * whole)) for weight in weights]
    if pool.weights is None:
        return _walk_in_step(slots, pool.targets, starts, steps, caps)
    paces = [weight * len(weights) for weight in weights]
    walkers = list(map(_Walker, pool.targets, starts, steps, paces, caps, repeat(whole - 1)))
    return _walk_by_weight(slots, walkers, whole)


def _walk_in_step(
    slots: list[bytes], targets: Sequence[bytes], starts: list[int], steps: list[int], room: list[int]
) -> Iterator[None]:
    """With equal weights each target has one turn in a round. Most turns fail, so those are cheap."""
    size = free = len(slots)
    is_free, turn, walkers = [True] * size, 0, list(zip(count(), starts, steps))
    while free:
        for n in [n for n, start, step in walkers if is_free[(start + turn * step) % size]]:
            if room[n] and is_free[slot := (starts[n] + turn * steps[n]) % size]:
                slots[slot], is_free[slot] = targets[n], False
                room[n] -= 1
                free -= 1
        turn += 1
        if not turn % 4:
            walkers = [walker for walker in walkers if room[walker[0]]]
        yield


def _walk_by_weight(slots: list[bytes], walkers: list[_Walker], whole: int) -> Iterator[None]:
    size = free = len(slots)
    while free:
        for walker in walkers:
            walker.credit += walker.pace
            while walker.credit >= whole and walker.room:
                walker.credit -= whole
                if not slots[walker.slot]:
                    slots[walker.slot] = walker.target
                    walker.room -= 1
                    free -= 1
                walker.slot = (walker.slot + walker.step) % size
        walkers = [walker for walker in walkers if walker.room]
        yield
