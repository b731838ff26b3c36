"""Cuts lists and watches into objects as their bytes arrive. The library parses only whole messages."""

from collections.abc import Iterable, Iterator

from kpx.kube.objects.protobuf import MAGIC
from kpx.kube.objects.protobuf.decode import parse

MAX_OBJECT_BYTES = 32 << 20  # etcd stores no object over 1.5 MiB unless told to
_FIRST, _SECOND = 1 << 3 | 2, 2 << 3 | 2  # the tags of fields 1 and 2, when they have a length


class ChunkReader:
    """Holds one chunk, or one object if that is larger. Raises EOFError, or ValueError for nonsense."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._data, self._at, self._dropped = b"", 0, 0

    @property
    def position(self) -> int:
        return self._dropped + self._at

    def ended(self) -> bool:
        return self._at == len(self._data) and not self._fill(1)

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._data) and not self._fill(size):
            raise EOFError
        self._at += size
        return self._data[self._at - size : self._at]

    def length(self, tag: int) -> int:
        """Reads the start of a field."""
        found, low = self.take(2)
        if found != tag:
            raise ValueError("an unexpected field")
        size, shift = low & 127, 7
        while low > 127 and shift < 64:
            [low] = self.take(1)
            size, shift = size | (low & 127) << shift, shift + 7
        return size

    def fields(self, tag: int, end: int) -> Iterator[bytes]:
        """The values of a repeated field, up to that position."""
        while self._dropped + self._at < end:
            data, at = self._data, self._at + 3
            # Nearly every object has a length of two bytes, and lies within the chunk.
            if at < len(data) and data[at - 3] == tag and data[at - 2] > 127 >= data[at - 1]:
                stop = at + (data[at - 2] & 127 | data[at - 1] << 7)
                if stop <= len(data):
                    self._at = stop
                    yield data[at:stop]
                    continue
            yield self.take(self.length(tag))

    def _fill(self, size: int) -> bool:
        if size > MAX_OBJECT_BYTES:
            raise ValueError(f"an object of over {MAX_OBJECT_BYTES >> 20} MiB")
        parts, have = [self._data[self._at :]], len(self._data) - self._at
        while have < size and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            have += len(chunk)
        self._data, self._at, self._dropped = b"".join(parts), 0, self.position
        return have >= size


def list_parts(kind: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The list's metadata, and then each item."""
    reader = ChunkReader(chunks)
    if reader.take(len(MAGIC)) != MAGIC or parse("TypeMeta", reader.take(reader.length(_FIRST))).kind != kind:
        raise ValueError(f"not a {kind}")
    end = reader.length(_SECOND) + reader.position
    yield reader.take(reader.length(_FIRST))
    yield from reader.fields(_SECOND, end)


def frames(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The events of a watch over plain HTTP, each of which follows its length."""
    reader = ChunkReader(chunks)
    while not reader.ended():
        yield reader.take(int.from_bytes(reader.take(4)))


def unwrap(data: bytes) -> bytes:
    """An object without its envelope."""
    if not data.startswith(MAGIC):
        raise ValueError("not a Kubernetes object")
    raw: bytes = parse("Envelope", data[len(MAGIC) :]).raw
    return raw
