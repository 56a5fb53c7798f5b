#!lua flags=allow-oom
-- Publish a file whose chunks are stored, or a batch, which keeps its `input` file until it has
-- been read. `idempotency` is the Redis key of an Idempotency-Key, or empty.
-- Returns {'ok', info, cancelled}, of the earlier record if this is a retry; {'conflict'};
-- {'lost'} if a chunk or the input is gone, or if `only_retry` is set and this is none;
-- or {'memory', used, limit}.
local key, index, id, info, ttl_ms = take(), take(), take(), take(), take_number()
local idempotency, digest, idempotency_ttl_ms = take(), take(), take()
local last_chunk, input, open_batches, memory_share = take(), take(), take(), take_number()
local owner, only_retry = take(), take() == '1'

local function is_there(record) return tonumber(call('HGET', record, 'expires') or 0) > now end
local function found(record) return {'ok', unpack(call('HMGET', record, 'info', 'cancelled'))} end

require('ledger').make_due(owner, key)  -- whether it is stored or not
if is_there(key) then return found(key) end
if idempotency ~= '' then
  local first_digest, first = unpack(call('HMGET', idempotency, 'digest', 'record'))
  if first_digest and first_digest ~= digest then return {'conflict'} end
  if first and is_there(first) then return found(first) end
end
if only_retry or (last_chunk ~= '' and call('HEXISTS', key, last_chunk) == 0) then return {'lost'} end

if input ~= '' then
  if not is_there(input) then return {'lost'} end
  local used, limit = require('memory').pressure(memory_share)
  if used then return {'memory', used, limit} end
  call('HINCRBY', input, 'readers', 1)
  call('PEXPIRE', input, ttl_ms, 'GT')
  call('HSET', key, 'input', input)
  call('ZADD', open_batches, now, key)
end
call('HSET', key, 'info', info, 'expires', now + ttl_ms)
call('PEXPIRE', key, ttl_ms)
if idempotency ~= '' then
  call('HSET', idempotency, 'digest', digest, 'record', key)
  call('PEXPIRE', idempotency, idempotency_ttl_ms)
end

-- Each addition looks for a few expired ids, so an index that nobody lists stays small.
for _, other in ipairs(call('ZRANDMEMBER', index, 4)) do
  if not is_there(index .. ':' .. other) then call('ZREM', index, other) end
end
call('ZADD', index, 0, id)
if call('PTTL', index) < ttl_ms then call('PEXPIRE', index, ttl_ms) end
return found(key)
