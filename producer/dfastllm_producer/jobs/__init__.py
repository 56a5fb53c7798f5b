"""Jobs: many rows that share their settings.

`rows` turns an input's records into the rows of a `plan`. `runner` takes a plan through Redis a
window at a time, and keeps the answers in one of the `stores`. `upload` sends a whole plan instead,
and `job` fetches its results. Either way, `results` builds the output rows.
"""
