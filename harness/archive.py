"""Reading `.npz` files that may be damaged or hostile."""

import os
import zipfile
import zlib
from pathlib import Path

import numpy as np

from opharness.dtypes import Array
from opharness.errors import UsageError, one_line


def get_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def read_arrays(path: Path, description: str) -> dict[str, Array]:
    """Every array, by name. `description` says in an error what the file should have been."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            assert archive.zip is not None
            if sum(member.file_size for member in archive.zip.infolist()) > get_memory_bytes():
                raise MemoryError
            return {name: np.asarray(archive[name]) for name in archive}
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None
    except (MemoryError, OverflowError):
        raise UsageError(f"{path}: its arrays are larger than this machine's memory") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        cause = one_line(error)[:200]
        raise UsageError(f"{path}: not {description}, or a damaged one ({cause})") from None
