"""One child process: start it, listen to it with bounded memory, and leave nothing of it."""

import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from refgraft.evaluation.sandbox.confinement import STARTUP_SECONDS

_CHUNK_BYTES = 1 << 16
_KEPT_BYTES = 4096
_POLL_SECONDS = 0.05
_DYING_SECONDS = 10


class Child:
    def __init__(
        self, process: subprocess.Popen[bytes], channel: int, streams: selectors.BaseSelector
    ) -> None:
        self.answers = b""  # the first bytes that came over the channel
        self.output = b""  # the last bytes that were printed
        self.bytes_written = 0
        self._process = process
        self._channel = channel
        self._streams = streams

    @property
    def status(self) -> int | None:
        """The exit status, once the process has ended and all that it wrote has been read."""
        return None if self._streams.get_map() else self._process.poll()

    def listen(self) -> None:
        """Take what has been written, waiting a moment if there is nothing."""
        if not self._streams.get_map():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_SECONDS)
            return
        for stream, _ in self._streams.select(_POLL_SECONDS):
            try:
                chunk = os.read(stream.fd, _CHUNK_BYTES)
            except BlockingIOError:
                continue
            except OSError:  # a reset, where the child left something unread
                chunk = b""
            self.bytes_written += len(chunk)
            if not chunk:
                self._streams.unregister(stream.fd)
            elif stream.fd == self._channel:
                self.answers = (self.answers + chunk)[:_KEPT_BYTES]
            else:
                self.output = (self.output + chunk)[-_KEPT_BYTES:]

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a zombie
            os.killpg(self._process.pid, signal.SIGKILL)
        # The sandbox dies just after bubblewrap does, and its streams close when it has.
        deadline = time.monotonic() + _DYING_SECONDS
        while self.status is None and time.monotonic() < deadline:
            self.listen()


@contextmanager
def started(
    command: Sequence[str], job: bytes, environment: Mapping[str, str], folder: str
) -> Iterator[Child]:
    """The job goes over a socket, as a child cannot read back what it has written to one."""
    ours, theirs = socket.socketpair()
    with ours, theirs, selectors.DefaultSelector() as streams:
        process = subprocess.Popen(
            command,
            stdin=theirs.fileno(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=folder,
            start_new_session=True,
        )
        child = Child(process, ours.fileno(), streams)
        with process:
            try:
                theirs.close()
                assert process.stdout is not None
                streams.register(process.stdout.fileno(), selectors.EVENT_READ)
                streams.register(ours.fileno(), selectors.EVENT_READ)
                ours.settimeout(STARTUP_SECONDS)
                with suppress(ConnectionError):  # it has died, and its output says why
                    ours.sendall(job)
                ours.setblocking(False)
                yield child
            finally:
                child.end()
