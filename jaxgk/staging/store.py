"""A folder of cache entries that processes can share. Whatever goes wrong with one, it is a miss."""

import contextlib
import hashlib
import io
import os
import pathlib
import tempfile
import zipfile

MAX_BYTES = 2**30  # unless JAX's own cache has a bound


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def read(folder: pathlib.Path, key: str) -> dict[str, bytes] | None:
    try:
        whole = (folder / key).read_bytes()
    except OSError:
        return None
    digest, data = whole[:32], whole[32:]
    if digest != _digest(key, data):
        return None
    with contextlib.suppress(OSError):  # the folder may be read-only
        os.utime(folder / key)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _evict(folder: pathlib.Path, room: int) -> None:
    """Those that were used longest ago go first."""
    for status, path in sorted(((p.stat(), p) for p in folder.iterdir()), key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)


def write(folder: pathlib.Path, key: str, parts: dict[str, bytes], room: int = MAX_BYTES) -> None:
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own:
            pathlib.Path(own, key).write_bytes(_digest(key, data.getvalue()) + data.getvalue())
            pathlib.Path(own, key).replace(folder / key)
        _evict(folder, room)
