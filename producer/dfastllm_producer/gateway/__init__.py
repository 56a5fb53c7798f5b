"""OpenAI's HTTP API in front of one or more queues. All its state is in Redis.

`command` and `server` start the process. Every call passes `middleware`, which turns any error
into OpenAI's, and `context`, which checks its key and rate limit, and then reaches `routes/`. The
format of the bodies is in `dfastllm_producer.openai`.

A completion: `queues` picks the model's queue, `request_group` submits the requests and reads their
replies, `rendering` turns those into the answer, and `completion_response` sends it, unless
`cancellation` cuts it short.

A batch: `multipart` and `files` store its input. The route only records the batch. Then the
`reconciler` of whichever gateway is free runs a `reconciliation`, which turns the input into a job
(`inputs`), and later the job's results into files (`results`).
"""
