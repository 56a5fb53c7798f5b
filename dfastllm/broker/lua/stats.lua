#!lua flags=no-writes
-- Return the queue's load, the descriptions of its live workers, and that of the last one heard
-- from. The load and the live workers are left out unless they are asked for.
local keys = require('keys')

local wants_load, wants_workers = take() == '1', take() == '1'

local live = {}
if wants_workers then  -- which costs more the larger the fleet, so no worker asks
  for _, id in ipairs(call('ZRANGE', keys.workers, now, '+inf', 'BYSCORE')) do
    live[#live + 1] = call('HGET', keys.worker(id), 'info') or nil
  end
end
return {wants_load and require('backlog').measure(), live, call('HGET', keys.queue, 'worker')}
