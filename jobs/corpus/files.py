"""A file's bytes, unpacked, or the reason why it cannot hold a corpus."""

import gzip
import zlib
from io import BytesIO
from pathlib import Path

from jobs.corpus import limits
from jobs.wording import cause, printable
from steering.errors import InputError

_GZIP = b"\x1f\x8b"
_REFUSED = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with `git lfs pull`",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as .xlsx or CSV, with no password",
    b"%PDF-": "a PDF. Save its text as a table or as a text file",
}


def name_of(path: Path) -> str:
    return printable(str(path))


def unpacked_name(path: Path) -> Path:
    """reviews.csv for reviews.csv.gz."""
    return Path(path.stem if path.suffix.lower() == ".gz" else path.name)


def read_bytes(path: Path) -> bytes:
    name = name_of(path)
    buffer = BytesIO()
    limits.check_size(name, size=path.stat().st_size)
    with path.open("rb") as file:
        while buffer.write(file.read(2**20)):  # a pipe has no size to check beforehand
            limits.check_size(name, size=buffer.tell())
    data = buffer.getvalue()
    if data.startswith(_GZIP):
        data = _gunzip(name, data)
    for signature, what in _REFUSED.items():
        if data.startswith(signature):
            raise InputError(f"{name} is {what}.")
    return data


def _gunzip(name: str, packed: bytes) -> bytes:
    try:
        with gzip.open(BytesIO(packed)) as file:
            while file.read(2**20):  # measure first, so that too large a file never reaches memory
                limits.check_size(name, size=file.tell())
            file.seek(0)
            return file.read()
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{name} is a truncated or damaged gzip file ({cause(error)}). Fetch it again.") from None
