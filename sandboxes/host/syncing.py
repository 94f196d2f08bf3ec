"""Makes changes to a directory durable."""

import os
from pathlib import Path


def sync_directory(path: Path) -> None:
    """Flush a directory's entries to disk. Until then a power cut can lose a new file's name."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
