"""OpenAI's format, for job files and the gateway alike. Nothing here needs a web framework.

In: `schemas` and `chat_schemas` are the bodies, as pydantic models. `requests` picks one by its
URL, and `completion_request` turns a call into requests for the queue.

Out: `answers`, `streams` and `errors`. `responses` and `decisions` have both directions.

An answer is what an HTTP caller gets, and a reply is what a worker writes to Redis. A response is
an answer of /v1/responses.
"""
