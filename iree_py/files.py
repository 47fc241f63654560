"""Paths that users give, writes that never leave half a file, and the cache on disk."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from iree_py.errors import Error

_DIGEST_BYTES = 16


def checked_path(path: object, what: str, error: type[Error]) -> Path:
    """A path that the system can be asked about, so that using it raises only OSError."""
    if not isinstance(path, str | os.PathLike):
        raise error(f"{what} takes a path; got {type(path).__name__}.")
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(path):
            return Path(os.fsdecode(path))
    raise error(f"{what} got {os.fspath(path)!r}, which has a character that no path can have.")


def expand_home(path: str | Path) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(path))


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well. Raises OSError."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
        with target.open("wb") as stream:
            yield stream
        return
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        with suppress(OSError):
            temporary.unlink()


class DiskCache:
    """Bytes by key, in a folder under XDG_CACHE_HOME that processes may share.

    It never raises: a damaged entry is a miss, and a folder that can't be written holds nothing.
    Past `limit` bytes, the entries that were used longest ago go.
    """

    def __init__(self, name: str, limit: int = 256 << 20) -> None:
        self.name = name
        self.limit = limit

    @property
    def folder(self) -> Path:
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return Path(root, "iree-py", self.name)

    def get(self, *key: str | bytes) -> bytes | None:
        path = self._path(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        data = entry[_DIGEST_BYTES:]
        return data if xxhash.xxh3_128_digest(data) == entry[:_DIGEST_BYTES] else None

    def put(self, data: bytes, *key: str | bytes) -> None:
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self._path(key), durable=False) as file:
                file.write(xxhash.xxh3_128_digest(data) + data)
            self._trim()

    def _path(self, key: tuple[str | bytes, ...]) -> Path:
        parts = (part.encode() if isinstance(part, str) else part for part in key)
        return self.folder / xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, parts)))

    def _trim(self) -> None:
        with os.scandir(self.folder) as listing:
            entries = [(entry.stat(), entry.path) for entry in listing]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > self.limit:
                os.unlink(path)
