-- What an API key makes Redis keep. A ledger is a hash of each record's bytes and their total,
-- beside a zset of when each is due for a look, since records expire unseen. An owner has two:
-- `used`, and `reserved` for answers to come.

local PAGE, HOUR_MS = 50, 3600 * 1000
local LONGEST_LIFE_MS = 61 * 24 * HOUR_MS  -- of a batch, and of its input

local function of(owner) return prefix .. 'storage:' .. owner, prefix .. 'reserved:' .. owner end

local function set(ledger, record, bytes, due_in_ms)
  local change = bytes - tonumber(call('HGET', ledger, record) or 0)
  if change ~= 0 then call('HINCRBY', ledger, 'total', string.format('%d', change)) end
  if bytes > 0 then
    call('HSET', ledger, record, string.format('%d', bytes))
    call('ZADD', ledger .. ':due', now + due_in_ms + 1, record)
  else
    call('HDEL', ledger, record)
    call('ZREM', ledger .. ':due', record)
  end
end

-- Count a record, which need not exist yet.
local function charge(ledger, record, bytes)
  local ttl_ms = call('PTTL', record)
  set(ledger, record, bytes, ttl_ms < 0 and HOUR_MS or math.min(ttl_ms, HOUR_MS))
  call('PEXPIRE', ledger, LONGEST_LIFE_MS)
  call('PEXPIRE', ledger .. ':due', LONGEST_LIFE_MS)
end

-- Look at some records that are due. A closed batch counts as its description and `overhead`, or
-- without that as nothing. Returns the bytes of all but `own`, and whether more may be due.
local function settle(ledger, own, overhead)
  local due = call('ZRANGE', ledger .. ':due', '-inf', now, 'BYSCORE', 'LIMIT', 0, PAGE)
  for _, record in ipairs(due) do
    local ttl_ms, bytes = call('PTTL', record), tonumber(call('HGET', ledger, record) or 0)
    local readers, closed = unpack(call('HMGET', record, 'readers', 'closed'))
    if ttl_ms < 0 then
      bytes = 0
    elseif closed then
      bytes = overhead and call('HSTRLEN', record, 'info') + overhead or 0
    elseif tonumber(readers or 0) > 0 or string.find(record, '}:batch:', 1, true) then
      ttl_ms = math.min(ttl_ms, HOUR_MS)  -- a gateway of 0.2 does not make it due when it ends
    end
    set(ledger, record, bytes, ttl_ms)
  end
  local total, own_bytes = unpack(call('HMGET', ledger, 'total', own))
  return tonumber(total or 0) - tonumber(own_bytes or 0), #due == PAGE
end

-- Have the next charge see what has become of a record.
local function make_due(owner, record)
  for _, ledger in ipairs({of(owner)}) do call('ZADD', ledger .. ':due', 'XX', 0, record) end
end

return {of = of, charge = charge, settle = settle, make_due = make_due}
