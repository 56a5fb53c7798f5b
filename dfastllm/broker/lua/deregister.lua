#!lua flags=allow-oom
-- Withdraw a worker. Its kind counts for a while longer, in case it is only restarting.
--include fleet
local worker = take()

local kind = call('HGET', worker_key(worker), 'kind')
if kind then call('ZREM', ready_key(kind), worker) end
call('ZREM', workers_key, worker)
call('DEL', worker_key(worker))
