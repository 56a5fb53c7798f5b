"""What a test can do to a follower before it starts. It imports little, as each follower must."""

import os
import signal
from unittest import mock

import torch

from dfastllm.engine.kernels import fused_layers
from dfastllm.engine.models import hardware, loader
from dfastllm.engine.models.model import Model
from dfastllm.engine.warmup import paths

MOST_ROWS = 70


def lack_memory():
    """Fail in the second layer, between its two sums, and in the head, for too many rows."""

    def limited(real, applies):
        def run(self, *arguments):
            if applies(self, *arguments):
                torch.empty(2**60, dtype=torch.uint8)
            return real(self, *arguments)

        return run

    body = fused_layers.FusedBody
    feed = limited(
        body._feed_forward,
        lambda own, layer, rows: layer is own._layers[1] and len(rows) > MOST_ROWS,
    )
    mock.patch.object(body, "_feed_forward", feed).start()
    head = limited(Model.uncapped_logits, lambda _, rows, *__: len(rows) > MOST_ROWS)
    mock.patch.object(Model, "uncapped_logits", head).start()


def lack_room_to_load():
    hardware.free_memory = lambda _: 0


def die_loading():
    loader.load_weights = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def lose_the_fused_layers():
    paths.body_parts = lambda _: None
