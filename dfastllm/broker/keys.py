"""The key names that Python needs. `lua/common.lua` maps all of them."""


class Keys:
    """One queue's names. The braces are literal: they put all its keys in one Cluster slot."""

    def __init__(self, queue: str) -> None:
        self.prefix = f"dfastllm:{{{queue}}}:"
        self.work_channel = f"{self.prefix}work"

    def abort(self, request_or_job_id: str) -> str:
        """The key whose existence aborts a request, or all the rows of a job."""
        return f"{self.prefix}abort:{request_or_job_id}"

    def reply(self, request_id: str) -> str:
        """A request's reply stream, and the channel that announces additions to it."""
        return f"{self.prefix}reply:{request_id}"

    def results(self, job_id: str) -> str:
        """A job's result stream, and the channel that announces additions to it."""
        return f"{self.prefix}job:{job_id}:results"
