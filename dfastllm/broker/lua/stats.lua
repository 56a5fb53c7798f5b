#!lua flags=no-writes
-- Return the queue's load, and the descriptions of its live workers.
--include backlog
--include descriptions
return {measure_load(), worker_descriptions()}
