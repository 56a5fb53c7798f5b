"""Our model for lm-evaluation-harness, run by the real harness on small local tasks."""

import json
from types import SimpleNamespace

import pytest

from dfastllm import ValidationError
from tests.support.jobs import write_rows
from tests.support.tiny import LLADA, chat

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    {
        "question": "The capital of France is",
        "choices": ["Paris", "a small dog", "Rome"],
        "gold": 0,
    },
    {"question": "Q: 2 + 2?\nA:", "choices": ["5", "4"], "gold": 1},
    {"question": "Bees make\n", "choices": ["honey.", "café ☕"], "gold": 0},
]


def write_task(folder, name, rows, **fields):
    source = write_rows(folder / f"{name}.jsonl", rows)
    options = {"data_files": {"test": str(source)}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": options, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | fields))


@pytest.fixture(autouse=True)
def offline_datasets(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")


def test_on_smollm2_it_equals_the_harnesss_own_model(queue, tmp_path):
    queue.worker("--model", SMOL, "--max-model-len", 96, wait=False)
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    import dfastllm_producer.lm_eval  # noqa: F401

    asked = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "gold"}
    write_task(tmp_path, "pick", QUESTIONS, output_type="multiple_choice", **asked)
    whole = {"doc_to_text": "", "doc_to_target": "question"}
    long = {"question": " ".join(f"Room {n} has a café." for n in range(30))}  # three windows
    write_task(
        tmp_path,
        "whole",
        [*QUESTIONS[:2], QUESTIONS[0] | long],
        output_type="loglikelihood_rolling",
        **whole,
    )
    limits = {"until": [".", "\n"], "max_gen_toks": 4, "do_sample": False, "num_beams": 1}
    write_task(
        tmp_path,
        "say",
        QUESTIONS[:2],
        output_type="generate_until",
        generation_kwargs=limits,
        doc_to_text="question",
        doc_to_target="{{choices[gold]}}",
    )

    begun = {"gen_prefix": "The answer is", "doc_to_text": "question"}
    write_task(tmp_path, "pick_on", QUESTIONS[:1], output_type="multiple_choice", **asked | begun)
    begun |= {"generation_kwargs": limits, "doc_to_target": "{{choices[gold]}}"}
    write_task(tmp_path, "say_on", QUESTIONS[:1], output_type="generate_until", **begun)

    def responses(model, arguments):
        plain = evaluate(model, arguments, ["pick", "whole", "say"])
        return plain | evaluate(model, arguments, ["pick_on", "say_on"], apply_chat_template=True)

    def evaluate(model, arguments, names, **options):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        found = lm_eval.simple_evaluate(
            model, arguments, names, device="cpu", task_manager=tasks, bootstrap_iters=0, **options
        )
        return {
            name: [r for s in samples for r in s["filtered_resps"]]
            for name, samples in found["samples"].items()
        }

    # Its length leaves out the last token, which is only predicted.
    theirs = responses(HFLM(SMOL, dtype="float32", device="cpu", max_length=95), None)
    ours = responses("dfastllm", f"redis_url={queue.url},queue={queue.name}")
    assert (ours["say"], ours["say_on"]) == (theirs["say"], theirs["say_on"])
    assert ours["whole"] == pytest.approx(theirs["whole"], abs=2e-3)
    for name in ("pick", "pick_on"):
        assert ours[name] == [
            (pytest.approx(score, abs=1e-3), greedy) for score, greedy in theirs[name]
        ]
    assert len(ours["pick"]) == 7 and any(greedy for _, greedy in ours["pick"])


def test_its_arguments_choose_a_worker_of_its_own_and_the_sampling():
    from dfastllm_producer.lm_eval import DFastLLM

    model = DFastLLM.create_from_arg_string(f"model={LLADA},block_length=16", {"device": "cpu"})
    engine = model._deployment.engine
    assert (engine.model, engine.device, model._params.block_length) == (LLADA, "cpu", 16)
    with pytest.raises(ValidationError, match="did you mean 'block_length'"):
        DFastLLM.create_from_arg_string("block_lenght=16")


@pytest.mark.parametrize("sampling", [{"temperature": 1.0}, {}])
def test_repeats_under_a_seed_differ_and_can_be_repeated(served, sampling):
    from dfastllm_producer.lm_eval import DFastLLM

    def answers():
        model = DFastLLM(redis_url=served.url, queue=served.name, seed=1, mode="standard")
        prompt = model.apply_chat_template(chat("shuffle 1234567"))
        options = {"do_sample": True, "max_gen_toks": 16, **sampling}
        return model.generate_until([SimpleNamespace(args=(prompt, options))] * 6)

    first = answers()
    assert len(set(first)) > 3 and answers() == first


def test_beam_search_is_refused(served):
    from dfastllm_producer.lm_eval import DFastLLM

    model = DFastLLM(redis_url=served.url, queue=served.name)
    with pytest.raises(ValidationError, match="no beam search"):
        model.generate_until([SimpleNamespace(args=("a", {"num_beams": 10}))])
