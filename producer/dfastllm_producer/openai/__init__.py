"""OpenAI's format, for job files and the gateway alike. Nothing here needs a web framework.

In: `requests` translates a body's fields, `schemas` checks those that are not sampling parameters,
and `completion_request` joins the two. Out: `replies`, `batches` and `errors`.
"""
