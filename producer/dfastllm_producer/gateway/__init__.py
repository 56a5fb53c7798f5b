"""OpenAI's HTTP API in front of one or more queues. All its state is in Redis.

`command` and `server` start the process. Every call passes `middleware`, which turns any error
into OpenAI's, and `context`, which checks its key and rate limit, and then reaches `routes/`.

A completion: `order` checks the body, `queues` picks the model's queue, `run` submits the
requests and reads their replies, and `answer` sends them, within the limits of `deadlines`.

A batch: `form` and `files` store its input. The route only writes the batch down. Then `tender`,
in whichever gateway is free, makes a `visit` that turns the input into a job (`intake`), and
later the job's results into files (`results`).
"""
