#!lua flags=no-writes
-- Return the descriptions of the live workers, and that of the last one heard from.
--include descriptions
return {worker_descriptions(), call('HGET', queue_key, 'worker')}
