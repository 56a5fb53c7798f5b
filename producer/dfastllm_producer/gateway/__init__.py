"""OpenAI's HTTP API in front of one or more queues. All its state is in Redis.

`command` and `server` start the process. Every call passes `middleware`, which turns any error
into OpenAI's, and `context`, which checks its key and rate limit, and then reaches `routes`. The
format of the bodies is in `dfastllm_producer.openai`.

A completion: `queues` picks the model's queue, `request_group` submits the requests and reads their
replies, and `completion_response` sends the answer, unless `cancellation` cuts it short.

A batch: the routes only store its input and its description, as `records`. Then the `reconciler` of
whichever gateway is free turns the input into a job (`batch_input`), and later the job's results
into files (`batch_output`).
"""
