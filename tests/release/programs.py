"""Programs that were written against release 0.1. Each runs under that release and under this one.

They import only its public names, take a Redis URL and a queue, and return what JSON can hold.
"""

import asyncio
import math
from dataclasses import asdict
from importlib.metadata import version

import dfastllm
from dfastllm import SamplingParams
from dfastllm_producer import AsyncClient, Client

GREEDY = SamplingParams(temperature=0)
SLOW = GREEDY.replace(mode="standard", max_tokens=400, regex=r"\d{400}")


def _chat(text):
    return [{"role": "user", "content": text}]


def _raised(kind, call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


def identify(_url, _queue):
    return [version("dfastllm"), dfastllm.__file__]


def generate(url, queue):
    with Client(url, queue) as client:
        output = client.generate(_chat("reverse 123"), GREEDY.replace(n=2, logprobs=2))
        assert [(c.index, c.text, c.finish_reason) for c in output.outputs] == [
            (0, "321", "stop"),
            (1, "321", "stop"),
        ]
        choice = output.outputs[0]
        assert [(each.token, len(each.top)) for each in choice.logprobs] == [(d, 2) for d in "321"]
        total = sum(each.logprob for each in choice.logprobs)
        assert math.isclose(choice.cumulative_logprob, total, abs_tol=1e-6)
        assert (output.prompt, output.metrics.attempts) == (_chat("reverse 123"), 1)
        assert client.generate(output.prompt_token_ids, GREEDY).outputs[0].text == "321"

        kinds = [{"one_of": ["123", "321"]}, {"regex": r"\d{3}"}, {"stop": "3"}, {"max_tokens": 2}]
        params = [GREEDY.replace(**kind) for kind in kinds]
        handles = client.submit_batch([_chat("sort 312")] * len(kinds), params)
        assert [each.result().outputs[0].text for each in handles] == ["123", "123", "12", "12"]


def stream(url, queue):
    with Client(url, queue) as client:
        params = GREEDY.replace(mode="standard")
        handle = client.submit(_chat("copy 4853"), params, request_id="streamed")
        chunks = list(handle.stream())
        assert "".join(chunk.new_text for chunk in chunks) == chunks[-1].text == "4853"
        assert "░" in chunks[0].preview
        assert [chunk.finished for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        assert list(client.get("streamed").stream(after=chunks[0].id)) == chunks[1:]
        again = client.submit(_chat("copy 4853"), params, request_id="streamed")
        assert again.result() == handle.result()


def use_asyncio(url, queue):
    async def main():
        async with AsyncClient(url, queue) as client:
            prompts = [_chat("copy 123"), _chat("reverse 123")]
            first, second = await client.submit_batch(prompts, GREEDY, stream=True)
            assert "".join([chunk.new_text async for chunk in first.stream()]) == "123"
            assert (await second.result()).outputs[0].text == "321"
            assert (await client.generate(_chat("sort 312"), GREEDY)).outputs[0].text == "123"
            job = await client.submit_job([{"n": "312"}], GREEDY, template="sort {n}")
            assert [row["text"] async for row in job.results(timeout=60)] == ["123"]
            await job.delete()

    asyncio.run(main())


def abort(url, queue):
    with Client(url, queue) as client:
        handle = client.submit(_chat("copy 123456789"), SLOW)
        seen = next(chunk for chunk in handle.stream() if chunk.text)
        handle.abort()
        [choice] = handle.result().outputs
        assert choice.finish_reason == "abort"
        assert choice.text.startswith(seen.text)
        assert "".join(chunk.new_text for chunk in handle.stream()) == choice.text


def meet_errors(url, queue):
    with Client(url, queue) as client:
        error = _raised(dfastllm.ValidationError, client.generate, "1" * 600, GREEDY)
        assert (error.field, bool(error.request_id)) == ("prompt", True)
        error = _raised(dfastllm.ValidationError, client.generate, "1", GREEDY.replace(regex="("))
        assert error.field == "regex"
        _raised(dfastllm.NotFoundError, client.get, "nothing")


def run_a_job(url, queue):
    rows = [
        {"messages": _chat("sort 312"), "id": "a", "team": "é"},
        {"bad": "row"},
        {"messages": _chat("copy 456"), "n": 2, "logprobs": 1},
        {"prompt": "1" * 600},
    ]
    with Client(url, queue) as client:
        job = client.submit_job(rows, GREEDY)
        first, bad, pair, long = client.get_job(job.job_id).results(timeout=60)
        assert list(first) == ["id", "text", "finish_reason", "usage", "error", "input"]
        assert (first["id"], first["text"], first["input"]) == ("a", "123", {"team": "é"})
        assert [choice["text"] for choice in pair["choices"]] == ["456", "456"]
        assert bad["error"]["type"] == long["error"]["type"] == "ValidationError"
        status = job.status()
        assert (status.total, status.completed, status.failed, status.finished) == (4, 2, 2, True)
        assert job.retry() == 1
        assert list(job.results(timeout=60)) == [first, bad, pair, long]
        job.delete()
        _raised(dfastllm.NotFoundError, job.status)

        job = client.submit_job([{"messages": _chat("copy 1")}] * 2, SLOW)
        job.abort()
        assert [row["finish_reason"] for row in job.results(timeout=60)] == ["abort"] * 2
        job.delete()


def submit(url, queue, requests, options):
    """`requests` has a prompt and the fields of its parameters, by id."""
    with Client(url, queue) as client:
        for name, (prompt, fields) in requests.items():
            client.submit(prompt, SamplingParams(**fields), request_id=name, **options)


def read(url, queue, request_ids):
    """Return each request's output, once its stream has been found to have no seam."""
    outputs = {}
    with Client(url, queue) as client:
        for name in request_ids:
            chunks, output = list(client.get(name).stream()), client.get(name).result()
            for choice in output.outputs:
                own = [chunk for chunk in chunks if chunk.index == choice.index]
                assert "".join(chunk.new_text for chunk in own) == choice.text, name
                assert [t for chunk in own for t in chunk.token_ids] == choice.token_ids, name
            outputs[name] = asdict(output)
    return outputs


def submit_job(url, queue, job_id, rows, fields, template):
    with Client(url, queue) as client:
        client.submit_job(rows, SamplingParams(**fields), job_id, template=template)


def read_job(url, queue, job_id):
    with Client(url, queue) as client:
        return list(client.get_job(job_id).results(timeout=60))
