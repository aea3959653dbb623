"""A command's streams, as bytes or as text."""

from __future__ import annotations

import codecs
import io
import os
from typing import Any

Codec = tuple[str, str]  # An encoding, and how it handles errors.


def codec_of(options: dict[str, Any]) -> Codec | None:
    """What ``Popen`` would use with these options, or ``None`` for bytes."""
    if not any(options.get(key) for key in ("text", "universal_newlines", "encoding", "errors")):
        return None
    encoding = io.text_encoding(options.get("encoding"))
    with io.TextIOWrapper(io.BytesIO(), encoding, options.get("errors")) as text:
        return text.encoding, text.errors or "strict"


def encode_input(data: object, codec: Codec | None) -> bytes:
    if codec:
        if not isinstance(data, str):
            raise TypeError(f"input must be a str in text mode, not {type(data).__name__}")
        return data.replace("\n", os.linesep).encode(*codec)
    try:
        return bytes(memoryview(data))  # type: ignore[arg-type]
    except TypeError:
        hint = " To send a str, pass text=True." if isinstance(data, str) else ""
        raise TypeError(f"input must be bytes, not {type(data).__name__}.{hint}") from None


class Stream:
    """Keeps the first ``room`` bytes. What does not decode is replaced, and noted in ``error``."""

    def __init__(self, codec: Codec | None, room: float) -> None:
        self._codec, self._room = codec, room
        self._kept = bytearray()
        self._live = codec and _Decoder(codec)
        self.truncated = False
        self.error: UnicodeError | None = None

    def keep(self, chunk: bytes) -> None:
        if len(chunk) > self._room:
            chunk, self.truncated = chunk[: int(self._room)], True
        self._kept += chunk
        self._room -= len(chunk)

    def decode(self, chunk: bytes, *, final: bool = False) -> str | bytes:
        """The next chunk as ``on_output`` should see it."""
        return self._decode(self._live, chunk, final) if self._live else chunk

    def value(self, *, complete: bool) -> str | bytes:
        if self._codec is None:
            return bytes(self._kept)
        # A cut can fall inside a character. That half is dropped, and is no decoding error.
        return self._decode(_Decoder(self._codec), self._kept, complete and not self.truncated)

    def _decode(self, decoder: _Decoder, data: bytes | bytearray, final: bool) -> str:
        state = decoder.characters.getstate()
        try:
            text = decoder.characters.decode(data, final)
        except UnicodeError as error:
            self.error = self.error or error.with_traceback(None)
            decoder.characters.setstate(state)
            decoder.characters.errors = "replace"
            try:
                text = decoder.characters.decode(data, final)
            except UnicodeError:  # UTF-16 with no byte order mark, which no handler can mend.
                text = "\ufffd"
        return decoder.newlines.decode(text, final)


class _Decoder:
    def __init__(self, codec: Codec) -> None:
        self.characters = codecs.getincrementaldecoder(codec[0])(codec[1])
        self.newlines = io.IncrementalNewlineDecoder(None, translate=True)
