import sys; sys.path.insert(0,__file__.rpartition('/')[0])
from ed import *
import pathlib
P='producer/dfastllm_producer/'
sub('dfastllm/prompts.py',("\n\ndef clean_prompt",'''
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model"), "assistant"),
    "developer": "system",
    "observation": "tool",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def is_chat(value: Any) -> bool:
    """Return whether a value has the shape of messages, OpenAI's or ShareGPT's."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and any(
        first.keys() >= set(keys) for keys in (_SHAREGPT_KEYS, _SHAREGPT_KEYS.values())
    )


def clean_prompt'''),
("    for key, value in message.items():\n",'''    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    for key, value in message.items():
'''),
("    return clean\n",'''    if (role := _ROLES.get(clean["role"].strip().lower())) is None:
        raise invalid("messages", clean["role"], "must each have the role system, user, assistant or tool")
    return clean | {"role": role}
'''))
sub(P+'openai/requests.py',('''        prompt = [m | {"role": "system"} if m.get("role") == "developer" else m for m in prompt]\n''',''))
w='dfastllm/broker/row_wire.py'
cut(w,'        fields: dict[str, Any] = {"prompt": prompt}','    def decode_row','''        return self._encode({"prompt": prompt}, overrides)

    def encode_values(self, values: Sequence[str], overrides: Mapping[str, Any]) -> bytes:
        """Return the payload of a row that fills the template."""
        return self._encode({"values": values}, overrides)

    def _encode(self, fields: dict[str, Any], overrides: Mapping[str, Any]) -> bytes:
        if own := {name: value for name, value in overrides.items() if name != "system"}:
            checked = self.params.replace(**own)
            changed = wire.params_fields(checked)
            fields["params"] = {n: changed.get(n, getattr(checked, n)) for n in sorted(own)}
        if "system" in overrides:  # among the parameters, where an older worker cannot ignore it
            fields.setdefault("params", {})["system"] = overrides["system"]
        return wire.check_size(wire.pack(fields))

''')
sub(w,('        params = self.params.replace(**fields["params"]) if "params" in fields else self.params\n        if self.template is None:','''        own = dict(fields.get("params", {}))
        system = own.pop("system", self.system)
        params = self.params.replace(**own) if own else self.params
        if self.template is None or "prompt" in fields:'''),("if self.system is None:","if system is None:"),("frame_prompt(prompt, self.system,","frame_prompt(prompt, system,"))
sub(P+'files/source.py',('''    if not first.startswith("["):
''','''    if not first.startswith("["):
        check_is_not_indented(start)
'''),("json_files import ","json_files import check_is_not_indented, "))
# cells' types move beside the columns
wr=pathlib.Path(P+'files/writers.py'); t=wr.read_text()
i,j=t.index("def _as_text("),t.index("def _inert(")
moved=t[i:j].replace("def _as_text(value: Any) -> str | None:\n",'def as_text(value: Any) -> str | None:\n    """Return text or None as it is, and any other value as JSON."""\n')
ren=lambda s:s.replace("_as_text(","as_text(").replace("_typed(","typed_cell(")
wr.write_text(ren(t[:i]+t[j:]).replace("TableLayout, free_name","TableLayout, as_text, free_name, typed_cell"))
c=pathlib.Path(P+'files/columns.py'); c.write_text(c.read_text().replace("from collections.abc","import json\nimport sys\nfrom collections.abc",1)+"\n\n"+ren(moved))
o=P+'commands/options.py'
sub(o,('        click.option("--id-column"','''        click.option("--chat", is_flag=True, help="Send each row's prompt as a user's message."),\n        click.option("--id-column"'''),
('        id_column=flags["id_column"],','        chat=flags["chat"],\n        id_column=flags["id_column"],'),
('''    return re.sub(r"\\\\([nt\\\\])"''','''    if found := _MEANT_AS_TEXT.search(value.replace("\\\\\\\\", "/")):
        kind = "tab" if "\\\\t" in found[0] else "line break"
        logger.warning("%s is sent with a %s in it: for a backslash, write two", found[0], kind)
    return re.sub(r"\\\\([nt\\\\])"'''),
("import json\n","import json\nimport logging\n"),("Flags = Mapping","logger = logging.getLogger(__name__)\n\nFlags = Mapping"),
("_ESCAPES = {",'''# LaTeX's commands, and Windows' paths.
_MEANT_AS_TEXT = re.compile(
    r"\\\\(times|theta|tau|text[a-z]*|tfrac|tilde|tanh?|triangle|neq|nabla|notin|newline)(?![a-z])"
    r"|\\b[A-Z]:(\\\\\\w+)*\\\\[nt][a-z]+(?=[\\\\.]\\w)"
)
_ESCAPES = {'''))
sub(P+'commands/run.py',('        "system": rules.system,\n','        "system": rules.system,\n        "chat": rules.chat or None,\n'))
# progress
cp=pathlib.Path(P+'commands/console.py'); t=cp.read_text()
i,j=t.index("def duration("),t.index("def report(")
body=t[i:j].replace('''        if not console.is_terminal and new_rows and now - reported >= _PLAIN_REPORT_SECONDS:''','''        if not (has_bar or is_quiet) and new_rows and now - reported >= interval:''').replace('''say(", ".join(filter(None, parts)))''','''print(", ".join(filter(None, parts)).ljust(width), end=end, file=sys.stderr, flush=True)''').replace("    started = reported",'''    # In a notebook, rich's bar would need widgets, so one line is rewritten.
    has_bar = console.is_terminal and not console.is_jupyter and not is_quiet
    interval, end, width = (0.5, "\\r", 60) if console.is_jupyter else (_PLAIN_REPORT_SECONDS, "\\n", 0)
    started = reported''').replace("console.is_terminal and not is_quiet else","has_bar else").replace("if not (has_bar or is_quiet) and new_rows","if (console.is_jupyter or not console.is_terminal) and new_rows").replace("now - reported >= interval:","(now - reported >= interval or (console.is_jupyter and done + new_rows == total)):")
pathlib.Path(P+'progress.py').write_text('''"""How far a job has come, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_PLAIN_REPORT_SECONDS = 15


'''+body)
cp.write_text((t[:i]+t[j:]).replace("_PLAIN_REPORT_SECONDS = 15\n",""))
import re
for f in [*pathlib.Path(P).rglob("*.py"),*pathlib.Path("tests").rglob("*.py")]:
    s=f.read_text()
    def fix(m):
        names=[n.strip() for n in (m[1] or m[2]).split(",") if n.strip()]
        mv=[n for n in names if n in("duration","progress_bar")]; rest=[n for n in names if n not in mv]
        if not mv: return m[0]
        return (f"from dfastllm_producer.commands.console import {', '.join(rest)}\n" if rest else "")+f"from dfastllm_producer.progress import {', '.join(mv)}\n"
    n=re.sub(r"from dfastllm_producer.commands.console import (?:\(([^)]*)\)|(.*))\n",fix,s)
    if n!=s: f.write_text(n)
# local worker
sub(P+'local/processes.py',('def _accepts(','''def own_worker(
    queue: QueueSettings, engine: DFastLLMConfig, worker: Mapping[str, Any]
) -> AbstractContextManager[subprocess.Popen[bytes]]:
    """Run the worker of a command or a program, which nobody else waits for."""
    # Only what was given, since some defaults depend on the worker's device.
    settings = queue.model_dump() | engine.model_dump(exclude_unset=True) | _WORKER_DEFAULTS
    return local_worker({**settings, "device": None, "devices": engine.device, **worker})


def _accepts('''),("import contextmanager","import AbstractContextManager, contextmanager"),("_START_SECONDS = 20\n",'_WORKER_DEFAULTS = {"lease_seconds": 5, "drain_seconds": 0, "log_level": "warning"}\n_START_SECONDS = 20\n'),("import install_advice\n","import install_advice\nfrom dfastllm.settings import DFastLLMConfig, QueueSettings\n"))
d=P+'commands/deployment.py'
cut(d,"                # Only what was given","            try:\n","                worker = stack.enter_context(own_worker(queue, self.engine, self.worker))\n")
sub(d,('import local_worker','import own_worker'),('_LOCAL_WORKER_DEFAULTS = {"lease_seconds": 5, "drain_seconds": 0, "log_level": "warning"}\n',''),("        **_LOCAL_WORKER_DEFAULTS,\n",""))
u=P+'jobs/upload.py'
cut(u,"    def of_rows(","        prepared = (",'''    def of_rows(cls, rows: Any, rules: RowRules, job_id: str | None) -> "Upload":
        """Plan the upload of rows that a program gives."""
        if (table := as_table(rows)) is not None:
            rules, rows = rules.for_columns(table.columns), table.rows(table.columns)
            check_columns(rules, table.columns, "the table", dashes="")
        elif rules.system and "{" in rules.system:  # a stream's columns are those of its first row
            seen = rows if isinstance(rows, Sequence) else [*islice(rows := iter(rows), 1)]
            rules = rules.for_columns(RowList(seen).columns)
            rows = rows if seen is rows else chain(seen, rows)
''')
sub(u,("Iterator, Mapping","Iterator, Sequence"),("from typing import ","from itertools import chain, islice\nfrom typing import Any, "),("from dfastllm_producer.jobs.template import Template\n","from dfastllm_producer.jobs.tables import RowList, as_table\nfrom dfastllm_producer.jobs.column_checks import check_columns\n"))
sub(P+'jobs/rows.py',("    def for_columns(",'''    @classmethod
    def of_call(cls, params: SamplingParams | None, template: str | None, **more: Any) -> "RowRules":
        """Return the rules that a client's arguments give."""
        parsed = None if template is None else Template(template)
        return cls(params=clean_params(params), template=parsed, **more)

    def for_columns('''),("SamplingParams, warn_of","SamplingParams, clean_params, warn_of"))
SIG='''
        self,
        table: Any,
        params: SamplingParams | None = None,
        *,
        template: str | None = None,
        system: str | None = None,
        chat: bool = False,
        expand: bool = False,
        priority: int = JOB_PRIORITY,
        progress: bool = True,
    ) -> Any:
'''
RULES="rules = RowRules.of_call(params, template, priority=priority, system=system, chat=chat, expand=bool(expand)%s)\n"
IMPORTS="from dfastllm_producer.jobs.table_job import TableJob\nfrom dfastllm_producer.jobs.windowed_job import discard_job\nfrom dfastllm_producer.progress import progress_bar\nfrom dfastllm_producer.jobs.upload import"
for f in ('async','sync'):
    sub(P+f'client/{f}_client.py',("        expand: bool = False,\n    ) -> ",'        expand: bool = False,\n        chat: bool = False,\n        id_column: str = "id",\n    ) -> '),
    ("        upload = Upload.of_rows(rows, params, job_id, priority, template, system, expand)\n","        "+RULES%", id_column=id_column"+"        upload = Upload.of_rows(rows, rules, job_id)\n"),
    ("rows: Iterable[Row],","rows: Iterable[Row] | Any,"),("JOB_PRIORITY, Row\n","JOB_PRIORITY, Row, RowRules\n"),("from dfastllm_producer.jobs.upload import",IMPORTS))
sub(P+'client/async_client.py',("rows: Each is a prompt, or a mapping with `prompt` or `messages` and optionally `id`,\n                `priority`,","rows: A table, as for `run`, or any iterable.\n                Each is a prompt, or a mapping with `prompt` or `messages` and optionally `id`,\n                `priority`,"),
("as the row's `fields`.\n","as the row's `fields`.\n            chat: Send each `prompt` as a user's message.\n            id_column: The column that names a row.\n"),
("    async def get_job(","    async def run("+SIG+'''        """Answer every row, and return the same kind of table with the answers added.

        A bad row has an `error`, and does not raise. A cancellation stops the job.

        Args:
            table: A pandas or Polars frame, an Arrow table, a Hugging Face `Dataset` or a list.
            params: For whatever a row does not set.
            template: As for `submit_job`.
            system: As for `submit_job`.
            chat: As for `submit_job`.
            expand: Add a column for each top-level property of a JSON answer.
            priority: For rows that have none.
            progress: Show progress on standard error.
        """
        '''+RULES%""+'''        job = TableJob(table, rules)
        try:
            with progress_bar(job.total, 0) if progress else nullcontext() as advance:
                async with aclosing(job.progress(self._session)) as steps:
                    async for step in steps:
                        if advance:
                            advance(*step)
        finally:
            await discard_job(self._session, job.header.job_id)
        return job.answered()

    async def get_job('''),("from typing import","from contextlib import aclosing, nullcontext\nfrom typing import"))
sub(P+'client/sync_client.py',("    def get_job(","    def run("+SIG+'''        """Return the same kind of table, with the answers added. Ctrl-C stops the job."""
        '''+RULES%""+'''        job, (loop, client) = TableJob(table, rules), self._process_state()
        try:
            with progress_bar(job.total, 0) if progress else nullcontext() as advance:
                for step in loop.iterate(job.progress(client._session)):
                    if self._service:
                        self._service.check()
                    if advance:
                        advance(*step)
        finally:
            loop.call(discard_job(client._session, job.header.job_id))
        return job.answered()

    def get_job('''),("from functools import","from contextlib import nullcontext\nfrom functools import"),
("from dfastllm.chunks","from dfastllm.broker.stats import serving_workers\nfrom dfastllm_producer.local.service import LocalService\nfrom dfastllm.chunks"),
('''        self._make_client = partial(AsyncClient, redis_url, queue, **settings)
        self._make_client()  # so that a bad setting raises here
        self._by_process: dict[int, _ProcessState] = {}
        self._lock = threading.Lock()
''','''        self._set_up(partial(AsyncClient, redis_url, queue, **settings), None)

    def _set_up(self, make_client: Callable[[], AsyncClient], service: LocalService | None) -> None:
        make_client()  # so that a bad setting raises here
        self._make_client, self._service = make_client, service
        self._by_process: dict[int, _ProcessState] = {}
        self._lock = threading.Lock()

    @classmethod
    def local(cls, model: str, **settings: Any) -> Self:
        """Start a private server and a worker, and return once the model has loaded.

        Both end with `close`, or with this process.

        Args:
            model: A hub id or a folder.
            **settings: Other fields of `DFastLLMConfig`.
        """
        service, self = LocalService(model, settings), cls.__new__(cls)
        self._set_up(partial(AsyncClient._from_settings, service.queue), service)
        try:
            loop, client = self._process_state()
            service.wait_until(lambda: loop.call(serving_workers(client._session.connection))[0])
        except BaseException:
            self.close()
            raise
        return self
'''),("import Iterable,","import Callable, Iterable,"),
('''Submitted requests go on."""
        loop, client = self._process_state()
        loop.close(client.close())
''','''Submitted requests go on, unless the client is `local`."""
        loop, client = self._process_state()
        loop.close(client.close())
        if self._service:
            self._service.close()
'''))

sub('tests/jobs/test_run.py',("""count('--template "{prompt}"') == 1""",'count("--chat makes it a message") == 1'))
sub(P+'jobs/windowed_job.py',("""        return self._result(row, wire.decode_row_output(event, self._info.num_choices))
""","""        outcome = wire.decode_row_output(event, self._info.num_choices)
        # Only a worker can compile the job's schema or pattern, and every row would fail by it.
        is_grammar = isinstance(outcome, ValidationError) and outcome.field in ("json_schema", "regex")
        if is_grammar and "cannot be enforced" in outcome.message and outcome.field not in wire.unpack(row.payload).get("params", ()):
            raise outcome
        return self._result(row, outcome)
""".replace("is_grammar = isinstance(outcome, ValidationError) and outcome.field in (\"json_schema\", \"regex\")\n        if is_grammar and \"cannot be enforced\" in outcome.message and","if isinstance(outcome, ValidationError) and outcome.message.startswith(_BAD_GRAMMAR) and")),
("_DISCARD_SECONDS = 3\n",'_DISCARD_SECONDS = 3\n_BAD_GRAMMAR = ("json_schema cannot be enforced", "regex cannot be enforced")\n'))
sub('README.md',("| [Sampling](","| [Tables](docs/tables.md) | Answering a DataFrame or a Dataset, also in a notebook |\n| [Sampling]("))
cut('docs/jobs.md','A `prompt` is continued as it is.','| Flag | Does |','''A `prompt` is continued as it is. For a chat model to answer it, give `--chat`; the commands warn if you
have not. A row's `system` is its system message.

Other tools' names apply too, and those columns are also copied to the output. A row fails if two names of one
setting disagree.

| Ours | Also read from |
|---|---|
| `messages` | ShareGPT's `conversations`, with roles such as `human` and `gpt`. An unknown role is an error. |
| `system` | `system_prompt` |
| `max_tokens` | `max_completion_tokens`, `max_new_tokens`, `max_output_tokens`, `gen_length` |
| `json_schema` | `response_format`, `guided_json` |
| `regex`, `one_of`, `stop`, `n` | `guided_regex`, `guided_choice`, `stop_sequences`, `num_return_sequences` |

With `--template`, a row is only data: its columns fill the `{slots}`, and a column that would be a setting
draws a warning. The text becomes a user's message if the model has a chat template. `{{` and `}}` are plain
braces, and braces inside a cell are never expanded.

- A slot can reach into lists and objects, as `{turns[0].text}` does. A column of that exact name wins.
- A template that is one slot, on a column of messages, sends them as a chat.
- A row fails if all its slots are empty.

''')
sub('docs/jobs.md',("also makes a `prompt` a user's message. |","also makes a `prompt` a user's message. `{name}` is a slot only if it names a column, and all other braces stay as typed. |"),
("Repeated ids all run, with a warning.","Repeated ids all run, with a warning, also where an id equals the number of a row that has none."),
("Each `custom_id` must be unique. |","Each `custom_id` must be unique. `url` may lack `/v1`, or be left out. |"),
("ends the command with status 2.\n","ends the command with status 2. So does a `--json-schema` or `--regex`\nthat the first worker cannot compile, except under `submit`, where each row fails.\n"))
sub('docs/wire-format.md',("\n## The other keys\n","\n## The other keys\n"))
sub('docs/upgrading.md',("| The default batch on","""| A row's `system`, `max_new_tokens` and [other tools' names](jobs.md#rows), in a job with no template | Were only copied to the output | Also apply | Rename them. |
| `{name}` in a job's system message, where it names a column | Was sent as typed | Is that column's text | Rename the column. |
| A row whose slots are all empty | Was answered | Fails | |
| A message's role | Went to the template as it was | `human`, `gpt` and the like are translated, and an unknown one is an error | Send the formatted text as a plain prompt. |
| The default batch on"""))
sub('docs/architecture.md',("\n## A step\n","""
`Client.run` sends a table's rows through the same `WindowedJob`, and keeps the results in memory
(`jobs/table_job.py`).

## A step
"""))
sub('tests/release/test_manual.py',("def test_the_demos_answers_are","""def test_the_tables_example_labels_a_frame(run_here, tmp_path):
    [code] = blocks("docs/tables.md", "python")
    (tmp_path / "frame.py").write_text(code)
    _, bad, good = run_here(tmp_path / "frame.py")
    assert " negative " in bad and " positive " in good


def test_the_demos_answers_are"""))
