"""Attention backends that go wrong, for a child process to import."""

import os
import signal
import time

from dfastllm.engine.kernels.attention import PlainAttention


class Crashing(PlainAttention):
    def __call__(self, *arguments):
        os.write(2, b"an illegal address\n")
        os.kill(os.getpid(), signal.SIGKILL)


class Wrong(PlainAttention):
    def __call__(self, *arguments):
        return super().__call__(*arguments) * 2


class Slow(PlainAttention):
    def __call__(self, *arguments):
        print("a library's chatter")
        time.sleep(0.3)
        return super().__call__(*arguments)
