"""Whether an Ogg file is whole. It states no length, and FFmpeg skips a bad page without a word."""

import zlib
from typing import IO

from onnxsmith.errors import InputError

_MARK, _HEADER = b"OggS", 27
_FLAGS, _CHECKSUM = 5, slice(22, 26)
_FIRST_PAGE, _LAST_PAGE = 2, 4  # flags
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_ONES = 0xFFFFFFFF


def check_pages(name: object, file: IO[bytes], start: int) -> int:
    """From the page at `start` on. Returns how many more recordings have been joined to it.

    A live recording may stop after any page, and a tag may follow a recording's last one.
    """
    file.seek(start)
    joined, has_ended = 0, False
    while header := file.read(_HEADER):
        if has_ended and not _MARK.startswith(header[: len(_MARK)]):
            break
        sizes = file.read(header[-1])
        if not _has_its_checksum(page := header + sizes + file.read(sum(sizes))):
            raise InputError(
                f"{name}: is cut short or damaged after byte {start:,}. Copy it again, or convert "
                "it to WAV."
            )
        joined += bool(page[_FLAGS] & _FIRST_PAGE)
        start, has_ended = start + len(page), bool(page[_FLAGS] & _LAST_PAGE)
    return joined


def _has_its_checksum(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits in the other order, and not inverted at either end."""
    blanked = page[: _CHECKSUM.start] + bytes(4) + page[_CHECKSUM.stop :]
    found = zlib.crc32(blanked.translate(_MIRRORED), _ONES) ^ _ONES
    return page.startswith(_MARK) and page[_CHECKSUM] == found.to_bytes(4).translate(_MIRRORED)
