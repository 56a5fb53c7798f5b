"""Tool calls through Redis."""

import json

from tests.support.grammars import DIGIT, record
from tests.support.tiny import chat, greedy
from tests.support.tool_models import function, tool_checkpoint

SHORT_LEASE = ("--lease-seconds", 1)


def test_calls_survive_a_killed_worker_with_no_seam(queue, engines, tmp_path):
    folder = tool_checkpoint(tmp_path / "model", "gemma")
    engine = engines(str(folder))
    goes_on = dict.fromkeys(engine._core.model.stop_ids, -100)
    tools = [function("f", parameters=record(a=DIGIT, b=DIGIT, c=DIGIT))]
    params = greedy(max_tokens=130, tools=tools, tool_choice="required", logit_bias=goes_on)
    first = queue.worker("--model", folder, *SHORT_LEASE, step_seconds=0.15)
    handle = queue.client.submit(chat("a"), params)
    seen = next(chunk for chunk in handle.stream() if chunk.tool_calls)
    first.kill()
    queue.worker("--model", folder)
    chunks, output = list(handle.stream()), handle.result()
    [choice], [alone] = output.outputs, engine.generate(chat("a"), params).outputs
    assert output.metrics.attempts == 2
    assert [call for chunk in chunks for call in chunk.new_tool_calls] == choice.tool_calls
    assert (choice.tool_calls[0], chunks[-1].text) == (seen.tool_calls[0], choice.text)
    assert len(choice.tool_calls) > 2
    assert [c.arguments for c in choice.tool_calls] == [c.arguments for c in alone.tool_calls]


def test_a_jobs_rows_call_tools_and_a_call_can_be_answered(served):
    tools = [function("f", parameters={"properties": {"v": {"const": 7}}, "required": ["v"]})]
    params = greedy(max_tokens=96, tools=tools, tool_choice="required")
    own = {"tools": [function("g")], "logit_bias": {"5": -1}, "min_p": 0.1}
    rows = [{"messages": chat("a")}, {"messages": chat("b"), "sampling_params": own}]
    first, second = (row["tool_calls"] for row in served.client.submit_job(rows, params).results())
    assert (json.loads(first[0]["arguments"]), second[0]["name"]) == ({"v": 7}, "g")
    later = [
        *chat("a"),
        {"role": "assistant", "tool_calls": second},
        {"role": "tool", "tool_call_id": second[0]["id"], "content": "1"},
    ]
    output = served.client.generate(later, params.replace(tool_choice="none", max_tokens=4))
    assert output.prompt[1]["tool_calls"][0]["function"] == {"name": "g", "arguments": "{}"}
    assert output.outputs[0].tool_calls is None
