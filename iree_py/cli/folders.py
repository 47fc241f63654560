"""Running a folder of .npz requests, each to an answer of the same name."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from iree_py.cli import options
from iree_py.cli.terminal import Tally, describe_error, printable
from iree_py.cli.values import Array, read_file, write_file
from iree_py.errors import (
    ConfigError,
    DeadlineError,
    InputError,
    OutOfMemoryError,
)


def run_folder(requests: Path, answers: Path, arguments: Namespace) -> int:
    """A bad request is reported and passed over. An answer is written whole or not at all."""
    paths = sorted(
        path
        for path in requests.iterdir()
        if path.suffix.lower() == ".npz" and not path.name.startswith(".")
    )
    if not paths:
        raise ConfigError(f"{requests} holds no .npz file.")
    answers.mkdir(parents=True, exist_ok=True)
    if answers.samefile(requests):
        raise ConfigError("The answers would overwrite the requests. Give --output another folder.")
    to_do = [path for path in paths if not (arguments.resume and _is_answered(path, answers))]
    tally = Tally(len(to_do), "requests")
    in_flight: deque[Path] = deque()
    failed = []

    def fail(path: Path, error: Exception) -> None:
        print(f"{printable(path.name)}: {describe_error(error)}", file=sys.stderr)
        (answers / path.name).unlink(missing_ok=True)  # it would answer an earlier request
        failed.append(path)
        tally.advance()

    def readable_requests() -> Iterator[dict[str, Array] | list[Array]]:
        for path in to_do:
            try:
                inputs = read_file(path)
            except InputError as error:
                fail(path, error)
            else:
                in_flight.append(path)
                yield inputs if isinstance(inputs, dict) else [inputs]

    if to_do:
        with options.open_session(options.load_module(arguments), arguments) as session:
            for result in session.map(
                readable_requests(), return_exceptions=True, timeout=arguments.timeout
            ):
                path = in_flight.popleft()
                if isinstance(result, InputError | DeadlineError | OutOfMemoryError):
                    fail(path, result)
                elif isinstance(result, BaseException):
                    raise result
                else:
                    write_file(answers / path.name, result)
                    tally.advance()
    answered, skipped = len(to_do) - len(failed), len(paths) - len(to_do)
    print(f"{answered} answered, {len(failed)} failed, {skipped} already done.")
    return int(bool(failed))


def _is_answered(request: Path, answers: Path) -> bool:
    answer = answers / request.name
    return answer.exists() and answer.stat().st_mtime_ns >= request.stat().st_mtime_ns
