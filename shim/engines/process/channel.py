"""Sending and receiving whole messages over a socket.

Note [No deadlock]
The training process never blocks on a socket: it keeps what does not fit, and reads from every
worker while it waits. So a worker may block freely, and a message may have any size.
"""

import contextlib
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from shim.memory.arena import Bytes
from shim.memory.serialization import aligned_empty

# A message's header has the size of its pickle and the number of its buffers. After the header
# come the sizes of the buffers, then the pickle, and then the buffers.
_HEADER = struct.Struct("<QI")
_CHUNK = 256 << 10  # This is about as many bytes as a socket holds.
# A host program may have restored SIGPIPE's default action, which is to end the process.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end of a connection. Its methods raise `ConnectionError` once the other has gone."""

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        end.setblocking(blocking)
        self.socket = end
        self.unsent = bytearray()
        self._partial = bytearray()
        self._chunk = memoryview(bytearray(_CHUNK))
        # These are a message whose buffers are still arriving, and the unfilled parts of those.
        self._message: tuple[bytearray, list[Bytes]] | None = None
        self._unfilled: deque[memoryview] = deque()

    def send(self, message: bytes | None, buffers: Sequence[pickle.PickleBuffer] = ()) -> None:
        """Send what is `unsent`, then `message`. Only an end that blocks can send `buffers`."""
        if message is not None:
            self.unsent += _HEADER.pack(len(message), len(buffers))
            for buffer in buffers:
                self.unsent += struct.pack("<Q", len(buffer.raw()))
            self.unsent += message
        try:
            while self.unsent:
                sent = self.socket.send(self.unsent, _NO_SIGNAL)
                del self.unsent[:sent]
        except BlockingIOError:
            pass
        for buffer in buffers:  # Neither end makes a copy of these.
            self.socket.sendall(buffer.raw(), _NO_SIGNAL)

    def receive(self) -> list[Any]:
        """Read once, and return the messages that are now complete, which may be none."""
        target = self._unfilled[0] if self._unfilled else self._chunk
        try:
            count = self.socket.recv_into(target)
        except BlockingIOError:
            return []
        if not count:
            raise ConnectionResetError
        if self._unfilled:
            self._mark_filled(count)
        else:
            self._partial += self._chunk[:count]
        messages = []
        while self._message or (self._partial and self._begin_message()):
            while self._unfilled and self._partial:
                count = min(len(self._unfilled[0]), len(self._partial))
                self._unfilled[0][:count] = self._partial[:count]
                del self._partial[:count]
                self._mark_filled(count)
            if self._unfilled or self._message is None:
                break
            data, buffers = self._message
            self._message = None
            messages.append(pickle.loads(data, buffers=buffers))
        return messages

    def _begin_message(self) -> bool:
        """Take the next message's pickle from the bytes received, if all of it has arrived."""
        data = self._partial
        if len(data) < _HEADER.size:
            return False
        size, count = _HEADER.unpack_from(data)
        start = _HEADER.size + 8 * count
        if len(data) < start + size:
            return False
        buffers = []
        if count:
            buffer_sizes = struct.unpack_from(f"<{count}Q", data, _HEADER.size)
            buffers = list(map(aligned_empty, buffer_sizes))
            self._unfilled.extend(buffer.data for buffer in buffers if len(buffer))
        self._message = data[start : start + size], buffers
        del data[: start + size]
        return True

    def _mark_filled(self, count: int) -> None:
        """Record that `count` more bytes of the first unfilled buffer have arrived."""
        rest = self._unfilled.popleft()[count:]
        if rest:
            self._unfilled.appendleft(rest)

    def hang_up(self) -> None:
        """Close the connection, even if a forked process still has a copy of this end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
