#!lua
-- Count a record as `bytes` against its owner's storage quota, and reserve room for its answers to
-- come. Each has a ledger. Records expire unseen, so each is looked at when it is due.
-- With no allow-oom, this refuses an upload at maxmemory even where INFO is hidden.
-- Returns {'ok' or 'full', the bytes of the owner's other records, and those that they reserve},
-- or {'again'} if more of them may be gone.
local used_ledger, reserved_ledger, key = take(), take(), take()
local bytes, reserved, overhead = take_number(), take_number(), take_number()
local quota, may_refuse = take_number(), take() == '1'
local PAGE, HOUR_MS = 50, 3600 * 1000
local LONGEST_LIFE_MS = 61 * 24 * HOUR_MS  -- of a batch, and of its input

local function set_bytes(ledger, record, count, due_in_ms)
  local change = count - tonumber(call('HGET', ledger, record) or 0)
  if change ~= 0 then call('HINCRBY', ledger, 'total', string.format('%d', change)) end
  if count > 0 then
    call('HSET', ledger, record, string.format('%d', count))
    call('ZADD', ledger .. ':due', now + due_in_ms + 1, record)
  else
    call('HDEL', ledger, record)
    call('ZREM', ledger .. ':due', record)
  end
end

-- Returns the bytes of the other records, and whether more are due.
local function settle(ledger)
  local due = call('ZRANGE', ledger .. ':due', '-inf', now, 'BYSCORE', 'LIMIT', 0, PAGE)
  for _, record in ipairs(due) do
    local ttl_ms, count = call('PTTL', record), tonumber(call('HGET', ledger, record) or 0)
    local readers, closed = unpack(call('HMGET', record, 'readers', 'closed'))
    if ttl_ms < 0 then
      count = 0
    elseif closed then  -- all that is left of a batch is its description
      count = ledger == used_ledger and call('HSTRLEN', record, 'info') + overhead or 0
    elseif tonumber(readers or 0) > 0 or string.find(record, '}:batch:', 1, true) then
      ttl_ms = math.min(ttl_ms, HOUR_MS)  -- a gateway of 0.2 does not make it due when it ends
    end
    set_bytes(ledger, record, count, ttl_ms)
  end
  local total, own = unpack(call('HMGET', ledger, 'total', key))
  return tonumber(total or 0) - tonumber(own or 0), #due == PAGE
end

local others, has_more_used = settle(used_ledger)
local others_reserved, has_more_reserved = settle(reserved_ledger)
-- Only a record that wants a reservation has to respect those of the others.
if quota and others + bytes + (reserved > 0 and others_reserved or 0) > quota then
  if has_more_used or has_more_reserved then return {'again'} end
  if may_refuse then return {'full', others, others_reserved} end
end

local ttl_ms = call('PTTL', key)
for _, entry in ipairs({{used_ledger, bytes}, {reserved_ledger, reserved}}) do
  local ledger, count = unpack(entry)
  set_bytes(ledger, key, count, ttl_ms < 0 and HOUR_MS or math.min(ttl_ms, HOUR_MS))
  call('PEXPIRE', ledger, LONGEST_LIFE_MS)
  call('PEXPIRE', ledger .. ':due', LONGEST_LIFE_MS)
end
return {'ok', others, others_reserved}
