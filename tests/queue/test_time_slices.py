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
