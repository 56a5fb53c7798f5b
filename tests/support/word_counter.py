"""A worker whose model only counts words, so that a test decides what can be learnt from a text."""

import asyncio
import random
import threading
import time
import zlib
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from dfastllm import DFastLLMError, RequestMetrics, RequestOutput
from dfastllm.api.answers import AnswerReader, ModelIdentity, answered
from dfastllm.api.questions import bad_question
from dfastllm.api.validation import prompt_too_long
from dfastllm.broker.leases import Heartbeat, Room, Write
from dfastllm.broker.row_wire import SharedMessage
from tests.support.claimers import bench_on

TOPICS = {
    "lost_card": ["lost", "stolen", "missing", "gone"],
    "fees": ["charge", "cost", "price", "paid"],
    "transfer": ["send", "wire", "payee", "abroad"],
}
FILLERS = [f"w{number}" for number in range(20)]


def tickets(count, seed=0):
    """Each text has words of its topic, and "now" if it is urgent."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        topic, is_urgent = list(TOPICS)[number % 3], rng.random() < 0.1
        words = [*rng.sample(TOPICS[topic], 3), *rng.sample(FILLERS, 4), *["now"] * is_urgent]
        rows.append({"body": " ".join(words), "topic": topic, "urgent": is_urgent})
    return rows


class WordCounter:
    identity = ModelIdentity("model", "fingerprint", None)
    width = 256

    def features(self, text):
        places = [zlib.crc32(word.encode()) % self.width for word in text.lower().split()]
        return np.bincount(places, minlength=self.width).astype(np.float32)

    def logits(self, text, name, question):
        """Like an encoder, it answers only choices, by their words."""
        if question.type != "choice":
            raise bad_question(name, "teach it")
        return np.array([2.0 * (label in text.split()) for label in question.labels])

    def answer(self, text, params, readers):
        if len(text) > 1000:
            raise prompt_too_long("shorten it", len(text))
        answers = {}
        for name, each in params.questions.items():
            if (key := (name, each.key)) not in readers:
                readers[key] = AnswerReader(name, each, self.identity, self.width)
            reader = readers[key]
            row = self.features(text) if reader.reads_features else self.logits(text, name, each)
            [answers[name]] = reader.answers(row[None])
            if not params.probabilities:
                answers[name].probabilities = None
        choice = answered(params.questions, answers)
        return RequestOutput("", "model", text, [], [choice], RequestMetrics())

    async def serve(self, queue, stop):
        async with bench_on(queue) as bench:
            worker, jobs, readers = await bench.worker("counter", 10**6), {}, {}
            while not stop.is_set():
                synced = await worker.leases.sync(
                    heartbeat=Heartbeat(replace(worker.info, sent_at=time.time())),
                    room=Room(256, 0),
                )
                writes = []
                for claim in synced.claims:
                    if not claim.shared:  # its job has been deleted
                        continue
                    if claim.shared not in jobs:
                        jobs[claim.shared] = SharedMessage.decode(claim.shared)
                    row = jobs[claim.shared].decode_row(claim.payload, can_chat=False)
                    try:
                        outcome = self.answer(row.prompt, row.params, readers)
                    except DFastLLMError as error:
                        outcome = error
                    writes.append(Write(claim, 1).finishing(outcome))
                await (worker.write(*writes) if writes else asyncio.sleep(0.01))

    @contextmanager
    def serving(self, queue):
        """Answer the rows of a queue's jobs."""
        stop = threading.Event()
        thread = threading.Thread(target=lambda: asyncio.run(self.serve(queue, stop)))
        thread.start()
        try:
            yield queue
        finally:
            stop.set()
            thread.join()
