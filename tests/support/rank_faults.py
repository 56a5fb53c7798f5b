"""What a test can do to a follower before it starts. It imports little, as each follower must."""

import os
import signal
from unittest import mock

import torch

from dfastllm.engine.kernels import fused_layers
from dfastllm.engine.models import hardware, loader
from dfastllm.engine.models.model import Model
from dfastllm.engine.runner import warm_up

MOST_ROWS = 70


def lack_memory():
    """Fail in the second layer, between its two sums, and in the head, for too many rows."""

    def limited(real, applies):
        def run(self, hidden, *more):
            if len(hidden) > MOST_ROWS and applies(self):
                if more:
                    self._attention.o_proj(*more)
                torch.empty(2**60, dtype=torch.uint8)
            return real(self, hidden, *more)

        return run

    layer = fused_layers._Layer
    feed = limited(layer.feed_forward, lambda self: self._attention.layer_idx == 1)
    mock.patch.object(layer, "feed_forward", feed).start()
    mock.patch.object(Model, "logits", limited(Model.logits, bool)).start()


def lack_room_to_load():
    hardware.free_memory = lambda _: 0


def die_loading():
    loader.load_weights = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def lose_the_fused_layers():
    warm_up.has_fused_body = lambda _: False
