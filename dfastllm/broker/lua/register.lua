#!lua flags=allow-oom
-- Announce a worker for `ttl_ms`, or withdraw it with 0. One queue serves one model: if a live
-- worker has another, this returns that worker's description and changes nothing.
local worker, fingerprint, info = take(), take(), take()
local ttl_ms, dead_retention = take_number(), take_number()

if ttl_ms == 0 then
  call('ZREM', workers_key, worker)
  call('DEL', worker_key(worker))
  return false
end

call('ZREMRANGEBYSCORE', workers_key, 0, now)
local other = call('ZRANGE', workers_key, -1, -1)[1]
if other then
  local theirs, other_info = unpack(call('HMGET', worker_key(other), 'fingerprint', 'info'))
  if theirs and theirs ~= fingerprint then return other_info end
end
call('HSET', worker_key(worker), 'fingerprint', fingerprint, 'info', info)
call('HSET', queue_key, 'worker', info)
call('PEXPIRE', worker_key(worker), ttl_ms)
call('ZADD', workers_key, now + ttl_ms, worker)
call('PEXPIREAT', workers_key, call('ZRANGE', workers_key, -1, -1, 'WITHSCORES')[2])
call('XTRIM', dead_key, 'MINID', math.max(0, now - dead_retention))
return false
