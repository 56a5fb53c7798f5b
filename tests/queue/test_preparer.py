"""The order in which a worker's claims reach its engine."""

import time
from types import SimpleNamespace

from dfastllm_worker.preparer import Preparer
from tests.support.waiting import until


def attempt(priority, seconds):
    return SimpleNamespace(
        claim=SimpleNamespace(priority=priority),
        grammar=None,
        is_over=False,
        read=lambda can_chat: None,
        prepare=lambda core: time.sleep(seconds),
    )


def test_a_less_urgent_request_does_not_overtake_one_that_is_slow_to_tokenize():
    core = SimpleNamespace(model=SimpleNamespace(tokenizer=SimpleNamespace(has_chat_template=True)))
    prepared = []
    preparer = Preparer(core, prepared.extend, prepared.append)
    preparer.submit([attempt(3, 0), attempt(0, 0.2)])
    preparer.submit([attempt(5, 0)])
    until(lambda: len(prepared) == 3)
    preparer.close()
    assert [each.claim.priority for each in prepared] == [0, 3, 5]
