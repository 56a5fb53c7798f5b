import pytest

from dfastllm import SamplingParams
from tests.support.tiny import chat, greedy, slow


def test_a_starved_request_gives_way_after_its_slice_and_ends_as_if_undisturbed(queue, llada):
    prompt, params = chat("repeat 123 x30"), slow(64)
    live = queue.client.submit_batch([chat("copy 123")] * 40, greedy(), priority=0)
    large = queue.client.submit(prompt, params, priority=9)
    queue.worker("--max-batch-size", 1, "--starvation-seconds", 0.3, step_seconds=0.01)

    def times(handle):
        entries = queue.redis.xrange(f"{queue.prefix}reply:{handle.request_id}")
        return [int(entry_id.split(b"-")[0]) for entry_id, _ in entries]

    assert {handle.result().outputs[0].text for handle in live} == {"123"}
    output = large.result()
    first, *_, last = times(large)
    assert sum(first < times(handle)[-1] < last for handle in live) >= 10
    assert output.outputs[0].token_ids == llada.generate(prompt, params).outputs[0].token_ids
    assert (output.metrics.attempts, output.metrics.forward_passes) == (1, 64)


@pytest.mark.parametrize(
    "fields",
    [
        {"one_of": [f"{n:05b}" for n in range(32)], "probabilities": True},
        {"questions": {f"q{n}": {"type": "choice", "choices": ["a", f"{n}"]} for n in range(30)}},
    ],
    ids=["labels", "questions"],
)
def test_what_shows_nothing_until_it_ends_gives_way_too(queue, llada, fields):
    prompt, params = chat("copy 10110"), SamplingParams(temperature=0, **fields)
    live = queue.client.submit_batch([chat("copy 123")] * 40, greedy(), priority=0)
    large = queue.client.submit(prompt, params, priority=9)
    flags = "--max-batch-size", 1, "--max-tokens-per-batch", 300, "--starvation-seconds", 0.3
    queue.worker(*flags, step_seconds=0.01)
    saved = set()  # how far it had got whenever a live request ended
    for handle in live:
        handle.result()
        saved.add(queue.saved_steps(large.request_id))
    assert len(saved - {0}) >= 2
    assert large.result().outputs[0].text == llada.generate(prompt, params).outputs[0].text
