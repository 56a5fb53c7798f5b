"""Jobs: many rows that share their settings.

`job_file` checks an input, and `rows` turns its records into rows for Redis. `upload` sends them
all, and `reader` fetches their results; `windowed_job` sends some at a time, and `resume_file`
keeps what has finished. Either way, `results` builds the output rows.
"""
