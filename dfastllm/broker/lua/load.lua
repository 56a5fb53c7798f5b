#!lua flags=no-writes
-- Return the queue's load.
--include backlog
return measure_load()
