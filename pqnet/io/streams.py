"""Guards for voxel streams that are shorter, longer or other than their header says."""

from typing import BinaryIO

from isal import isal_zlib

from pqnet.errors import PqnetError

CHUNK = 2**22
SPARE_BYTES = 2**16  # some writers pad a file


def too_short() -> PqnetError:
    return PqnetError("holds fewer voxels than its header says: it is truncated or damaged. Copy or export it again.")


def too_long() -> PqnetError:
    return PqnetError("expands to more than its header says: it is damaged. Export it again.")


def verify_compressed(file: BinaryIO, size: int, spare: int = SPARE_BYTES) -> None:
    """Inflate the gzip or zlib stream at the file's position to its checksum, keeping none of it."""
    inflater, total = isal_zlib.decompressobj(wbits=32 + isal_zlib.MAX_WBITS), 0
    while not inflater.eof:
        data = inflater.unconsumed_tail or file.read(CHUNK)
        inflated = len(inflater.decompress(data, CHUNK))
        total += inflated
        if total > size + spare:
            raise too_long()
        if not data and not inflated:
            raise too_short()
    if total < size:
        raise too_short()
