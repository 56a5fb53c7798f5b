import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dfastllm import SamplingParams, ValidationError
from dfastllm.broker import wire
from dfastllm_producer.commands.options import text_flag
from dfastllm_producer.inputs.files import Inputs
from dfastllm_producer.jobs.job_file import JobFile
from dfastllm_producer.jobs.row_settings import PROMPT_COLUMNS, ColumnRules
from dfastllm_producer.jobs.rows import RowRules
from dfastllm_producer.jobs.template import Template
from tests.support.grammars import record
from tests.support.jobs import SHORT, copies, read_rows, write_rows
from tests.support.tiny import chat, greedy
from tests.support.tool_models import function

ASK = chat("copy 123")
SHAREGPT = [{"from": "human", "value": "copy 123"}]


def system(text):
    return [{"role": "system", "content": text}]


@pytest.fixture
def sent(tmp_path):
    """Returns what a chat model gets of each row, or why the row failed."""

    def sent(rows, template=None, name=None, **rules):
        path = tmp_path / (name or ("a.csv" if isinstance(rows, str) else "a.jsonl"))
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        template = template and Template(template)
        with Inputs([str(path)], template.columns if template else PROMPT_COLUMNS) as source:
            rules = RowRules(params=SamplingParams(), template=template, **rules)
            file = JobFile(source, rules, None)
            decode = file.rules.shared.decode_row
            return [row.rejection or decode(row.payload, can_chat=True) for row in file.rows()]

    return sent


def prompts(requests):
    return [getattr(request, "prompt", request) for request in requests]


def test_a_rows_own_system_text_is_sent(sent):
    rows = [{"system": "A", "messages": ASK}, {"system": "A", "prompt": "copy 123"}]
    rows += [{"system": "A", "messages": system("A") + ASK}, {"system": "", "messages": ASK}]
    assert prompts(sent(rows, system="B")) == [system("A") + ASK] * 3 + [system("B") + ASK]
    [clash, number] = sent([{"system": s, "messages": system("C") + ASK} for s in ("A", 5)])
    assert "give one" in clash and "must be text" in number


def test_braces_in_the_system_message_are_slots_only_where_they_name_a_column(sent):
    rows = [{"q": "copy 123", "lang": "{q}"}, {"q": "copy 123"}]
    assert prompts(sent(rows, "{q}", system='{lang} {other} {"a": {{1}}}')) == [
        system(f'{lang} {{other}} {{"a": {{{{1}}}}}}') + ASK for lang in ("{q}", "")
    ]
    assert prompts(sent(rows, "{q}", system="{lang}")) == [system("{q}") + ASK, ASK]


@pytest.mark.parametrize("template", [None, "{conversations}"])
def test_a_sharegpt_conversation_is_a_chat(sent, template):
    longer = [{"from": "System", "value": "A"}, *SHAREGPT, {"from": "gpt", "value": "1"}]
    rows = [{"conversations": c} for c in (SHAREGPT, longer, [{"from": "bob", "value": "a"}])]
    short, long, unknown = prompts(sent(rows, template))
    assert short == ASK and long == [*system("A"), *ASK, {"role": "assistant", "content": "1"}]
    assert "must each have the role" in unknown and "bob" in unknown


def test_a_column_of_conversations_beside_a_prompt_is_data(sent):
    assert prompts(sent("prompt,conversations\na,[3\n")) == ["a"]


def test_slots_reach_into_lists_and_objects_and_an_exact_name_wins(sent):
    turns = [{"text": "a", "1": "b"}, {"text": "c"}]
    rows = [{"turns": turns}, {"turns": turns, "turns[0].text": "d"}, {"turns": []}]
    *found, short = prompts(sent(rows, "{turns[0].text}{turns[0][1]}{turns[-1]['text']}"))
    assert found == [chat("abc"), chat("dbc")] and short == "the row has no [0] in 'turns[0].text'"
    with pytest.raises(ValidationError, match=r"no column 'turn\[0\]'"):
        sent(rows, "{turn[0]}")


def test_a_row_whose_slots_are_all_empty_fails(sent):
    half, total = prompts(sent("no,a,b\n1,x,\nTotal, ,\n", "{a} {b}"))
    assert (half, total) == (chat("x "), "the row has nothing in 'a', 'b'")


def test_an_escape_that_looks_like_text_is_refused():
    for text in (r"2\times3", r"C:\temp\a.txt"):
        with pytest.raises(ValidationError, match="for a backslash, write two"):
            text_flag(text)
    assert [text_flag(r"2\\times3"), text_flag(r"Q:\nthe end")] == [r"2\times3", "Q:\nthe end"]


def test_a_column_in_double_braces_is_refused_unless_it_also_fills_a_slot(sent):
    with pytest.raises(ValidationError, match=r"\{\{q\}\} would be sent as the text \{q\}"):
        sent([{"q": "a", "b": "b"}], "{{q}} {b}")
    assert prompts(sent([{"q": "a"}], "{{q}} is {q}")) == [chat("{q} is a")]


@pytest.mark.parametrize(
    ("row", "template", "warning"),
    [
        ({"b": "b"}, "{{q}} {b}", None),
        ({"prompt": "a", "max_tokens": 2}, "{prompt}", "does not set 'max_tokens'"),
        ({"prompt": "a", "n": 2}, "{prompt} {n}", None),
    ],
)
def test_a_template_warns_of_what_it_leaves_out(sent, caplog, row, template, warning):
    sent([row], template)
    assert warning in caplog.text if warning else not caplog.text


def test_chat_makes_a_message_and_keeps_the_rows_settings(sent):
    [request] = sent([{"prompt": "copy 123", "max_tokens": 2}], chat=True)
    assert (request.prompt, request.params.max_tokens) == (ASK, 2)


def test_settings_apply_under_their_other_names(sent):
    given = [{name: 2} for name in ("max_completion_tokens", "max_new_tokens", "gen_length")]
    given += [{"sampling_params": {"max_new_tokens": 2}}, {"max_tokens": 2, "gen_length": 2}]
    assert {r.params.max_tokens for r in sent([{"prompt": "a", **g} for g in given])} == {2}
    assert "both set max_tokens" in sent([{"prompt": "a", "max_tokens": 2, "gen_length": 3}])[0]
    [in_json] = sent([{"prompt": "a", "response_format": {"type": "json_object"}}])
    [in_sheet] = sent('prompt,Max New Tokens,response_format\na,3,"{""type"":""json_object""}"\n')
    assert in_json.params.json_schema == in_sheet.params.json_schema == {"type": "object"}
    assert in_sheet.params.max_tokens == 3


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ([{"prompt": "a", "id": 3}, {"prompt": "a", "id": 2}, {"prompt": "a"}], "1 and 3"),
        ("id,prompt\n,a\n1,b\n", "2 and 3"),
    ],
)
def test_an_id_that_equals_another_rows_number_draws_a_warning(sent, caplog, rows, lines):
    sent(rows)
    assert f"is at lines {lines}" in caplog.text


def test_batch_lines_are_told_from_data_and_read_as_other_services_write_them(sent):
    assert prompts(sent("custom_id,subject,body\n1,copy,123\n", "{subject} {body}")) == [ASK]
    body = {"messages": ASK, "max_tokens": "8", "top_p": 1.0, "n": 1.0, "stop": None}
    urls = [{"url": "/chat/completions"}, {"url": "v1/chat/completions"}, {}, {"url": "/embed"}]
    *requests, refused = sent([{"custom_id": str(u), "body": body, **u} for u in urls])
    assert [(r.prompt, r.params.max_tokens) for r in requests] == [(ASK, 8)] * 3
    assert "url must be" in refused


@pytest.mark.parametrize("start", ["// exported\n", "/* a\nb */\n\n", "rows = \n"])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_text_before_indented_json_is_one_error(sent, start, name):
    with pytest.raises(ValidationError, match="line 1 is not JSON"):
        sent(start + json.dumps([{"prompt": "a", "stop": ["END"]}], indent=2), name=name)


def test_a_schema_that_would_fail_every_row_is_one_error(served, tmp_path):
    bad, out = {"type": "array", "uniqueItems": True}, tmp_path / "out.jsonl"
    rows = write_rows(tmp_path / "a.jsonl", copies([123, 456]))
    done = served.command("run", rows, "-o", out, "--json-schema", json.dumps(bad))
    assert (done.returncode, done.stderr.count("uniqueItems")) == (2, 1)
    assert served.command("run", rows, "-o", out, *SHORT).returncode == 0
    assert [row["text"] for row in read_rows(out)] == ["123", "456"]
    own = [{"messages": ASK, "json_schema": bad}, {"messages": ASK}]
    assert [row["text"] for row in served.client.run(own, greedy())] == [None, "123"]


def test_tools_that_cannot_be_enforced_stop_a_run_unless_the_fault_is_a_rows_own(served):
    bad = {"type": "array", "uniqueItems": True}
    ask = greedy(tools=[function("f", parameters=record(v=bad))], tool_choice="required")
    with pytest.raises(ValidationError, match="tools cannot be enforced"):
        served.client.run([ASK, ASK], ask)
    rows = [{"messages": ASK, "tool_choice": "required"}, {"messages": ASK}]
    own, other = served.client.run(rows, ask.replace(tool_choice="none"))
    assert ("cannot be enforced" in own["error"], other["text"]) == (True, "123")


def test_a_float32_cell_shows_only_its_own_digits_in_a_slot(tmp_path):
    long, single = 0.10000000149011612, pa.float32()
    table = {"a": pa.array([0.1], single), "b": pa.array([[1.2345678, 3]], pa.list_(single))}
    pq.write_table(pa.table(table | {"c": [long]}), tmp_path / "a")
    with Inputs([str(tmp_path / "a")], "abc") as source:
        rules = RowRules(params=greedy(), template=Template("{A} {b} {c}"), system="{b[0]}")
        new = JobFile(source, rules, None)
        stored = replace(rules, column_rules=ColumnRules(has_plain_slots=True))
        [row], [old] = new.rows(), JobFile(source, stored, None).rows()
    prompt = new.rules.shared.decode_row(row.payload, can_chat=False).prompt
    assert prompt == f"1.2345678\n\n0.1 [1.2345678, 3.0] {long}"
    assert json.loads(row.meta)[2]["a"] == long == float(wire.unpack(old.payload)["values"][0])


def test_a_system_column_that_fills_a_slot_does_not_replace_the_message(sent):
    rows = [{"messages": ASK, "system": "a pirate"}]
    assert prompts(sent(rows, system="You are {system}.")) == [system("You are a pirate.") + ASK]


def test_a_sheets_cell_of_messages_is_a_chat_in_a_template_too(sent):
    cell = json.dumps(SHAREGPT).replace('"', '""')
    assert prompts(sent(f'k,conversations\n1,"{cell}"\n', "{conversations}")) == [ASK]
