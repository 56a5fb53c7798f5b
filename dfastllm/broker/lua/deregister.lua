#!lua flags=allow-oom
-- Withdraw a worker. Its kind counts for a while longer, in case it is only restarting.
local keys = require('keys')

local worker = take()

local kind = call('HGET', keys.worker(worker), 'kind')
if kind then call('ZREM', keys.ready(kind), worker) end
call('ZREM', keys.workers, worker)
call('DEL', keys.worker(worker))
