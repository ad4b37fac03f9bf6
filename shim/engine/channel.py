"""Whole messages over a socket.

Note [No deadlock]
The training process never blocks on a socket: it keeps what does not fit, and reads from every
worker while it waits. So a worker may block freely, and a message may have any size.
"""

import contextlib
import socket
import struct

_HEADER = struct.Struct("<Q")
_CHUNK = 256 << 10  # About what a socket holds.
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

    def send(self, message: bytes) -> None:
        self.unsent += _HEADER.pack(len(message))
        self.unsent += message
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, _NO_SIGNAL)]
        except BlockingIOError:
            pass

    def receive(self) -> list[bytearray]:
        """Read once, and return the messages that are now complete, which may be none."""
        try:
            count = self.socket.recv_into(self._chunk)
        except BlockingIOError:
            return []
        if not count:
            raise ConnectionResetError
        data = self._partial
        data += self._chunk[:count]
        messages = []
        while len(data) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(data)[0]
            if len(data) < end:
                break
            messages.append(data[_HEADER.size : end])
            del data[:end]
        return messages

    def hang_up(self) -> None:
        """Close the connection, even if a forked process still has a copy of this end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
