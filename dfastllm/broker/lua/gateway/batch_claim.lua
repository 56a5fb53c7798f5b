#!lua flags=allow-oom
-- Lease the batch that has been due longest. If the reply is lost, the lease just runs out.
-- Returns {0, key, info, cancelled}, or {ms until one is due}, with -1 if none is open.
local open_batches, token, lease_ms = take(), take(), take_number()

local key, due = unpack(call('ZRANGE', open_batches, 0, 0, 'WITHSCORES'))
if not key then return {-1} end
if tonumber(due) > now then return {due - now} end
local info, cancelled = unpack(call('HMGET', key, 'info', 'cancelled'))
if not info then
  call('ZREM', open_batches, key)
  return {0}
end
call('HSET', key, 'token', token)
call('ZADD', open_batches, now + lease_ms, key)
return {0, key, info, cancelled}
