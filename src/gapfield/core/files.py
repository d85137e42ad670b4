"""Atomic file replacement."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO


@contextmanager
def write_atomically(path: Path, private: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` only if the block raises no exception.

    A `private` file is readable by its owner alone from its creation, whatever it replaces.
    """
    if path.exists() and not path.is_file():  # A device or a pipe cannot be replaced.
        with path.open("wb") as file:
            yield file
        return
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".gapfield-{secrets.token_hex(8)}.partial")
    try:
        opener = partial(os.open, mode=0o600 if private else 0o666)
        with open(temporary_path, "x+b", opener=opener) as file:
            if target_path.exists() and not private:
                shutil.copymode(target_path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        if error.filename == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
