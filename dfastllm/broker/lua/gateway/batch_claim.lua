#!lua flags=allow-oom
-- Lease the batch that has been due longest, of a page from `offset` on. Batches whose keys start
-- with any further argument are passed over. If the reply is lost, the lease just runs out.
-- Returns {'claimed', key, info, cancelled}, {'again', offset}, or {'wait', ms until another is
-- due}, with no time if none will be.
local open_batches, token, lease_ms, offset = take(), take(), take_number(), take_number()
local busy = {}
while has_more() do busy[take()] = true end
local page = next(busy) and 500 or 1

-- No batch is left for longer, unless the clock has gone back. Its holder may still be at work.
local LONGEST_REST_MS = 60000
for _, key in ipairs(call('ZRANGE', open_batches, now + LONGEST_REST_MS + 1, '+inf', 'BYSCORE', 'LIMIT', 0, 500)) do
  call('ZADD', open_batches, now + lease_ms, key)
end

local entries = call('ZRANGE', open_batches, offset, offset + page - 1, 'WITHSCORES')
for i = 1, #entries, 2 do
  local key, due = entries[i], tonumber(entries[i + 1])
  if due > now then return {'wait', due - now} end
  if not busy[string.match(key, '^.*:')] then
    local info, cancelled = unpack(call('HMGET', key, 'info', 'cancelled'))
    if not info then
      call('ZREM', open_batches, key)
      return {'again', offset}
    end
    call('HSET', key, 'token', token)
    call('ZADD', open_batches, now + lease_ms, key)
    return {'claimed', key, info, cancelled}
  end
end
return #entries == 2 * page and {'again', offset + page} or {'wait'}
