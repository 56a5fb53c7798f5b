#!lua flags=allow-oom
-- Note the wish to cancel a batch, unless it is closed, and make it due.
-- Returns {info, cancelled}, or nothing if there is no such batch.
local key, open_batches = take(), take()

local info, closed, token = unpack(call('HMGET', key, 'info', 'closed', 'token'))
if not info then return false end
if not closed and call('HSETNX', key, 'cancelled', now) == 1 and not token then
  call('ZADD', open_batches, now, key)
end
return {info, call('HGET', key, 'cancelled')}
