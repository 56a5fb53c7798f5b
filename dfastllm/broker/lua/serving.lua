#!lua flags=allow-oom
-- Return the descriptions of the live workers, and that of the last one heard from.
local live = {}
for _, worker in ipairs(call('ZRANGE', workers_key, now, '+inf', 'BYSCORE')) do
  live[#live + 1] = call('HGET', worker_key(worker), 'info') or nil
end
return {live, call('HGET', lanes_key, 'worker')}
