"""Clients of a dfastllm queue. Importing them loads no torch."""

from dfastllm.broker.jobs import JobStatus
from dfastllm_producer.client.async_client import AsyncClient
from dfastllm_producer.client.handle import AsyncRequestHandle
from dfastllm_producer.client.sync_client import Client, Job, RequestHandle
from dfastllm_producer.jobs.job import AsyncJob

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "AsyncRequestHandle",
    "Client",
    "Job",
    "JobStatus",
    "RequestHandle",
]
