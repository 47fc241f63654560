"""The files that a command writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from iree_py.errors import ConfigError
from iree_py.files import atomic_write


@contextmanager
def output_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that is written whole, or else leaves the old one and raises ConfigError."""
    try:
        with atomic_write(path, durable=durable) as file:
            yield file
    except OSError as error:
        raise ConfigError(f"Can't write {path}: {error.strerror or error}.") from None
