"""One captured stream of a running command."""

from __future__ import annotations

import codecs
import io

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any


class Stream:
    """Keeps the first ``room`` bytes, and turns bytes into text if the pipe is a text one."""

    def __init__(self, pipe: IO[Any], room: float) -> None:
        self._room = room
        self._kept = bytearray()
        self._codec = (pipe.encoding, pipe.errors) if isinstance(pipe, io.TextIOWrapper) else None
        self._live = self._decoder()
        self.truncated = False

    def _decoder(self) -> io.IncrementalNewlineDecoder | None:
        if self._codec is None:
            return None
        encoding, errors = self._codec
        decoder = codecs.getincrementaldecoder(encoding)(errors or "strict")
        return io.IncrementalNewlineDecoder(decoder, translate=True)

    def keep(self, chunk: bytes) -> None:
        if len(chunk) > self._room:
            chunk, self.truncated = chunk[: int(self._room)], True
        self._kept += chunk
        self._room -= len(chunk)

    def decode(self, chunk: bytes, *, final: bool = False) -> str | bytes:
        """The next chunk as ``on_output`` should see it."""
        return chunk if self._live is None else self._live.decode(chunk, final)

    def value(self, *, complete: bool) -> str | bytes:
        if (decoder := self._decoder()) is None:
            return bytes(self._kept)
        # A cut can fall inside a character. That half is dropped, and is no decoding error.
        return decoder.decode(self._kept, final=complete and not self.truncated)
