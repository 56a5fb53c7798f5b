"""The key names that Python needs. `lua/lib/keys.lua` maps all of them."""


class Keys:
    """One queue's names. The braces are literal: they put all its keys in one Cluster slot."""

    def __init__(self, queue: str) -> None:
        self.prefix = f"dfastllm:{{{queue}}}:"
        self.work_channel = f"{self.prefix}work"  # where other producers wake all workers
        self.abort_channel = f"{self.prefix}abort"  # where a large job's abort is announced
        self.dead = f"{self.prefix}dead"
        self.open_batches = f"{self.prefix}open-batches"

    def abort(self, request_or_job_id: str) -> str:
        """The key whose existence aborts a request, or all the rows of a job."""
        return f"{self.prefix}abort:{request_or_job_id}"

    def reply(self, request_id: str) -> str:
        """A request's reply stream, and the channel that announces additions to it."""
        return f"{self.prefix}reply:{request_id}"

    def job(self, job_id: str) -> str:
        """A job's counts, and what its rows share."""
        return f"{self.prefix}job:{job_id}"

    def results(self, job_id: str) -> str:
        """A job's result stream, and the channel that announces additions to it."""
        return f"{self.prefix}job:{job_id}:results"

    def worker_channel(self, worker_id: str, topic: str) -> str:
        """Where one worker hears of "work" or of an "abort"."""
        return f"{self.prefix}worker:{worker_id}:{topic}"

    def index(self, kind: str, owner: str) -> str:
        """The ids of an owner's files or batches."""
        return f"{self.prefix}{kind}:{owner}"

    def record(self, kind: str, owner: str, record_id: str) -> str:
        """A file or a batch. The owner is in the name, so no lookup can reach another's."""
        return f"{self.index(kind, owner)}:{record_id}"

    def idempotency(self, owner: str, key_hash: str) -> str:
        """What an Idempotency-Key was first used for."""
        return f"{self.prefix}once:{owner}:{key_hash}"

    def letter(self, queue: str, entry_id: str) -> str:
        """What stands for a dead letter in its owner's ledger, which may be on another queue."""
        return f"{self.prefix}letter:{queue}:{entry_id}"

    def rate(self, owner: str) -> str:
        """How much of its rate limit an owner has used."""
        return f"{self.prefix}rate:{owner}"
