"""A loopback proxy that can lose a reply, go silent or be slow."""

import math
import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, port, renamed_ports=()):
        """`renamed_ports` maps ports in replies to others, so that a sentinel names proxies."""
        self._renamed = [(b"\n%d\r" % a, b"\n%d\r" % b) for a, b in dict(renamed_ports).items()]
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._pairs = []
        self._silenced = set()
        self._doomed = set()
        self._trigger = None
        self.replies_lost = 0
        self.bytes_per_second = math.inf
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_reply_to(self, marker, unless=b"*0\r\n*0\r\n"):
        """Cut the connection when the next command with `marker` in it has taken effect."""
        self._trigger = marker, unless

    def go_silent(self):
        """Swallow everything on the connections that are open now."""
        self._silenced.update(self._pairs)

    def cut(self):
        for pair in list(self._pairs):
            self._close(pair)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            try:
                pair = near, socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            for end in pair:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._pairs.append(pair)
            for side in (0, 1):
                threading.Thread(target=self._pump, args=(pair, side), daemon=True).start()

    def _pump(self, pair, side):
        with suppress(OSError):
            while data := pair[side].recv(2**16):
                trigger = self._trigger
                if side == 0 and trigger and trigger[0] in data:
                    self._doomed.add(pair)
                elif side == 1 and pair in self._doomed:
                    self._doomed.discard(pair)
                    if trigger and not data.startswith(b"-") and not data.endswith(trigger[1]):
                        self._trigger = None
                        self.replies_lost += 1
                        break
                if self.bytes_per_second < math.inf:
                    time.sleep(len(data) / self.bytes_per_second)
                for old, new in self._renamed:
                    data = data.replace(old, new)
                if pair not in self._silenced:
                    pair[1 - side].sendall(data)
        self._close(pair)

    def _close(self, pair):
        with suppress(ValueError):
            self._pairs.remove(pair)
        for end in pair:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
