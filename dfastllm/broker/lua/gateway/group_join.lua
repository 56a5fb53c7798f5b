#!lua
-- Join the request group that an Idempotency-Key stands for; with none, the caller's own becomes
-- it. The field 'run' holds its id.
-- Returns {id, when it was created, answered}, or nothing if the key was used for other content.
local key, digest, caller, wait_ms, ttl_ms = take(), take(), take(), take_number(), take()

local first_digest, answered = unpack(call('HMGET', key, 'digest', 'answered'))
if first_digest and first_digest ~= digest then return false end
if not first_digest then call('HSET', key, 'digest', digest, 'run', caller, 'created', now) end
if not answered then
  call('HSET', key, 'caller:' .. caller, now + wait_ms)  -- its gateway may die without leaving
  call('PEXPIRE', key, ttl_ms)
end
return call('HMGET', key, 'run', 'created', 'answered')
