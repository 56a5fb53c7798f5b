#!lua flags=allow-oom
-- 'renew' a batch's lease for `ms`, 'release' it until `ms` from now, or 'end' its care.
-- Returns whether the token still held it.
local key, open_batches, token, action, ms = take(), take(), take(), take(), take_number()
local CANCELLING_MS, LONGEST_REST_MS = 200, 60000

local holder, cancelled = unpack(call('HMGET', key, 'token', 'cancelled'))
if holder ~= token then return 0 end
if action ~= 'renew' then call('HDEL', key, 'token') end
if action == 'release' then ms = math.min(ms, cancelled and CANCELLING_MS or LONGEST_REST_MS) end
if action == 'end' then call('ZREM', open_batches, key) else call('ZADD', open_batches, now + ms, key) end
return 1
