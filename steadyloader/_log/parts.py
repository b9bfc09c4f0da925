"""The lines of one run, in order, from files that may be growing and rotating meanwhile."""

import codecs
import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from steadyloader._log.logfile import MAX_FILE_BYTES, MAX_OLD_FILES

CHUNK_BYTES = 1 << 18
PART = re.compile(rf"(.+\.jsonl)(?:\.[1-{MAX_OLD_FILES}])?")


def newest_part(path: Path) -> Path:
    """Given any part of a run, return `NAME.jsonl`, the path that identifies the run."""
    return path.with_name(match[1]) if (match := PART.fullmatch(path.name)) else path


def all_parts(run: Path) -> list[Path]:
    """Every name that a part may have, the newest first."""
    older = range(1, MAX_OLD_FILES + 1) if run.suffix == ".jsonl" else ()
    return [run, *(run.with_name(f"{run.name}.{number}") for number in older)]


class LogPart:
    """One file of a run. It stays open, so reading goes on after rotation has renamed it."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._decoder: codecs.IncrementalDecoder | None = None
        self._start, self._pending, self._offset = b"", "", 0

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def lines(self, samples_from: int = 0) -> Iterator[str]:
        """Yield the new complete lines. Samples before the byte `samples_from` may be left out."""
        status = self.status()
        if stat.S_ISREG(status.st_mode) and status.st_size < self._offset:  # It was truncated.
            self._decoder, self._start, self._pending = None, b"", ""
            self._offset = self._file.seek(0)
        while chunk := self._file.read(CHUNK_BYTES):
            self._offset += len(chunk)
            text = self._pending + self._decode(chunk).replace("\r", "\n")
            *lines, self._pending = text.split("\n")
            if len(self._pending) > MAX_FILE_BYTES:  # No record is this long.
                lines.append(self._pending)
                self._pending = ""
            skimming = self._offset < samples_from
            for line in lines:
                if (line := _trimmed(line)) and not (skimming and _is_whole_sample(line)):
                    yield line

    def unfinished_line(self) -> Iterator[str]:
        line, self._pending = _trimmed(self._pending or self._start.decode("latin-1")), ""
        self._start = b""
        if line:
            yield line

    def jump_to_tail(self, size: int) -> None:
        """Skip to the last `size` bytes. Read a line first, so that the encoding is known."""
        # A multiple of 4 does not split a code unit of UTF-16 or UTF-32.
        if (offset := (self.status().st_size - size) // 4 * 4) > self._offset:
            self._offset, self._pending = self._file.seek(offset), ""

    def close(self) -> None:
        self._file.close()

    def _decode(self, chunk: bytes) -> str:
        if self._decoder is None:
            self._start += chunk
            if len(self._start) < 4:
                return ""
            chunk, self._start = self._start, b""
            # The NULs that a power cut leaves in a file would pass for a wide encoding.
            encoding = json.detect_encoding(chunk) if any(chunk[:4]) else "utf-8"
            self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        return self._decoder.decode(chunk)


def _is_whole_sample(line: str) -> bool:
    """Recognise a sample without parsing it. Text in a field cannot match: JSON escapes quotes."""
    return line.endswith("]}") and '"event":"sample"' in line


def _trimmed(line: str) -> str:
    return line.strip(" \t\0\x1a\ufeff")


class LogParts:
    """A run's files. Each stays open until it is deleted, so no other file can reuse its inode."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._held: list[LogPart] = []  # the oldest first

    def lines(self, *, finish: bool, sample_bytes: int | None = None) -> Iterator[str]:
        """Yield what is new since the last call.

        Args:
            finish: whether to yield a last line that has no newline yet.
            sample_bytes: leave out the samples that are further than this from the run's end.
        """
        self._open_new_parts()
        remaining = sum(part.status().st_size for part in self._held)
        for part in list(self._held):
            yield from part.lines(0 if sample_bytes is None else remaining - sample_bytes)
            status, superseded = part.status(), part is not self._held[-1]
            remaining -= status.st_size
            if finish or superseded:
                yield from part.unfinished_line()
            if superseded and status.st_nlink == 0:
                self._held.remove(part)
                part.close()

    def close(self) -> None:
        while self._held:
            self._held.pop().close()

    def _open_new_parts(self) -> None:
        """Scan from newest to oldest. Rotation moves files the same way, so no part is missed."""
        known = len(self._held)
        for path in all_parts(self._run):
            with contextlib.suppress(FileNotFoundError):
                if not self._holds(path.stat()):
                    part = LogPart(path)
                    if self._holds(part.status()):
                        part.close()
                    else:
                        self._held.insert(known, part)

    def _holds(self, status: os.stat_result) -> bool:
        return any(os.path.samestat(status, part.status()) for part in self._held)
