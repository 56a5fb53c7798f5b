"""Questions and teaching, from the client to a real model and back."""

import random
import signal

import pytest

from dfastllm import SamplingParams, ValidationError
from tests.support.checkpoints import copy_checkpoint
from tests.support.queues import Queue
from tests.support.short_forms import long
from tests.support.tiny import FIXTURES, RECORDED, TRAINED, chat, greedy
from tests.support.waiting import until

MODERNBERT = "answerdotai/ModernBERT-base"
SIZE = {"size": {"type": "choice", "choices": ["small", "large"]}}
TOPIC = {"topic": {"type": "choice", "choices": ["Weather", "FOOTBALL", "home_cooking"]}}
BARE = {"template": "{body}", "progress": False}


def numbers(count, seed=0):
    """The digits alone tell the answer, so any model's states do."""
    rng = random.Random(seed)
    for number in range(count):
        digits = "".join(rng.choices(["123", "789"][number % 2], k=6))
        yield {"body": f"copy {digits}", "size": ["small", "large"][number % 2]}


def ask(runner, prompt, questions):
    return runner.generate(prompt, SamplingParams(questions=questions)).outputs[0].answers


@pytest.fixture(scope="module")
def taught(served):
    return served.client.teach(list(numbers(60)), SIZE, **BARE)


@pytest.fixture(scope="module")
def encoder(server):
    with Queue(server) as queue:
        queue.worker("--model", MODERNBERT)
        yield queue


@pytest.mark.parametrize(
    "name", [*TRAINED, *RECORDED[::3], *map(long, RECORDED[1::3] + RECORDED[2::3])]
)
def test_every_family_can_be_taught(queue, tmp_path, name):
    folder = FIXTURES / name
    if name == "tiny-bd3lm":  # it does not record its block length
        folder = copy_checkpoint(name, tmp_path / name, block_size=TRAINED[name])
    queue.worker("--model", folder)
    taught = queue.client.teach(list(numbers(60)), SIZE, **BARE)
    rows = queue.client.run(list(numbers(20, seed=1)), SamplingParams(questions=taught), **BARE)
    assert sum(row["size"] == row["input_size"] for row in rows) >= 18


def test_a_head_answers_alike_in_a_job_a_request_and_the_engine(served, llada, taught):
    rows = served.client.run(list(numbers(8, seed=1)), SamplingParams(questions=taught), **BARE)
    for runner in (served.client, llada):
        for prompt in (rows[0]["body"], chat(rows[0]["body"])):  # the second finds it cached
            answer = ask(runner, prompt, taught)["size"]
            assert (answer.value, answer.sure) == (rows[0]["size"], rows[0]["size_sure"])
            assert answer.confidence == pytest.approx(rows[0]["size_confidence"], abs=1e-4)


def test_taught_questions_share_one_pass(llada, taught):
    assert taught["size"]["evaluation"]["kept"] == "head"
    questions = dict.fromkeys("abcdef", taught["size"])
    assert llada.generate("copy 1", SamplingParams(questions=questions)).metrics.forward_passes == 1


def test_an_answer_does_not_depend_on_the_other_questions(llada, taught):
    questions = taught | {"odd": {"type": "predicate", "instructions": "add 1 2"}}
    together = ask(llada, "copy 123", questions)
    for name, question in questions.items():
        [alone] = ask(llada, "copy 123", {"renamed": question}).values()
        assert alone.probabilities == pytest.approx(together[name].probabilities, abs=1e-4)


def test_a_head_is_refused_on_another_model(engines, taught):
    with pytest.raises(ValidationError, match="question 'size': it was taught on"):
        ask(engines("tiny-dream"), "copy 1", taught)


def test_a_head_follows_the_config_and_not_the_folder(engines, taught, tmp_path):
    def edited(name, **fields):
        return engines(str(copy_checkpoint("tiny-llada", tmp_path / name, **fields)))

    assert (
        ask(edited("a", transformers_version="9"), "copy 123123", taught)["size"].sure is not None
    )
    with pytest.raises(ValidationError, match=r"use that model, config\.json"):
        ask(edited("b", rope_theta=77), "copy 123123", taught)


def test_under_another_quantization_nothing_is_said_of_sure(queue, taught):
    queue.worker("--quantization", "int8")
    answer = ask(queue.client, "copy 123123", taught)["size"]
    assert (answer.value, answer.sure) == ("small", None)


def test_a_head_outlives_a_workers_crash(queue, taught):
    first = queue.worker("--max-batch-size", 4, "--lease-seconds", 2, step_seconds=0.05)
    job = queue.client.submit_job(numbers(100), SamplingParams(questions=taught), template="{body}")
    until(lambda: job.status().completed)
    first.kill()
    assert job.status().pending
    queue.worker()
    assert all(row["fields"]["size"] == row["input"]["size"] for row in job.results())


def test_many_questions_end_though_they_take_rounds_and_give_way(queue, llada):
    questions = {f"q{n}": {"type": "choice", "choices": ["a", f"b{n}"]} for n in range(30)}
    params = SamplingParams(questions=questions)
    slow = queue.client.submit_batch(["copy 1"] * 3, params, priority=9)
    queue.worker("--max-tokens-per-batch", 256, "--max-batch-size", 2, step_seconds=0.01)
    [alone] = llada.generate(chat("copy 123"), greedy()).outputs
    for _ in range(5):
        urgent = queue.client.submit_batch([chat("copy 123")] * 2, greedy(), priority=0)
        assert [each.result().outputs[0].text for each in urgent] == [alone.text] * 2
    expected = [each.confidence for each in ask(llada, "copy 1", questions).values()]
    for output in (handle.result() for handle in slow):
        confidences = [each.confidence for each in output.outputs[0].answers.values()]
        assert confidences == pytest.approx(expected, abs=1e-4)
        assert output.metrics.forward_passes == 30


def test_an_encoder_chooses_by_the_words_of_the_labels(encoder):
    texts = ["It will rain all week.", "He scored twice in the final.", "Fry the onions [MASK]."]
    values = [ask(encoder.client, text, TOPIC)["topic"].value for text in texts]
    assert values == TOPIC["topic"]["choices"]


def test_an_encoder_refuses_an_untaught_predicate_once_for_a_job(encoder):
    params = SamplingParams(
        questions={"late": {"type": "predicate", "instructions": "Is it late?"}}
    )
    with pytest.raises(ValidationError, match=r"question 'late'.*teach"):
        encoder.client.run(list(numbers(50)), params, **BARE)


def test_a_text_that_is_too_long_is_an_error(llada, taught):
    with pytest.raises(ValidationError, match="too long"):
        ask(llada, "1" * 100_000, taught)


def test_a_question_that_is_too_long_for_one_worker_is_left_for_another(queue):
    small = queue.worker("--max-tokens-per-batch", 40)
    large = queue.worker("--lease-seconds", 999)
    large.send(signal.SIGSTOP)
    handle = queue.client.submit("copy 1", SamplingParams(questions=TOPIC))
    until(lambda: "left for a worker with a larger token budget" in small.log)
    large.send(signal.SIGCONT)
    assert handle.result().outputs[0].answers["topic"].value in TOPIC["topic"]["choices"]


def test_an_abort_between_two_workers_leaves_the_saved_readings_out(queue):
    worker = queue.worker("--drain-seconds", 0, step_seconds=0.05)
    params = SamplingParams(one_of=[f"{n:07b}" for n in range(128)], probabilities=True)
    handle = queue.client.submit(chat("copy 1"), params)
    until(lambda: queue.saved_steps(handle.request_id))
    worker.send(signal.SIGTERM)
    worker.process.join()
    handle.abort()
    assert (handle.result().aborted, handle.result().outputs[0].text) == (True, "")
    assert queue.events(handle.request_id)[-1].keys() & {b"request", b"progress"} == {b"request"}
