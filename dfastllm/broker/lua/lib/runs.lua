-- What windowed jobs have yet to send.
local keys = require('keys')

-- The rows that live producers have yet to send, by priority, and in all.
local function unsent_rows()
  local counts, total = {}, 0
  for _, job in ipairs(call('ZRANGE', keys.runs, now, '+inf', 'BYSCORE')) do
    local unsent, priority = unpack(call('HMGET', keys.job(job), 'unsent', 'priority'))
    priority = tonumber(priority or 7)  -- until its first row, the default for jobs
    if unsent then counts[priority], total = (counts[priority] or 0) + unsent, total + unsent end
  end
  return counts, total
end

-- Note what a windowed job has yet to send; with no count, that it is over. KEDA can read only a
-- key's length, so the sum is also kept as the length of a list.
local function note_unsent(job, count)
  local SILENCE_MS, ABANDON_MS, ROWS_PER_ITEM, MOST_ITEMS = 30000, 20000, 1000, 5000
  if count then
    call('HSET', keys.job(job), 'unsent', count, 'abandon_at', string.format('%d', now + ABANDON_MS))
    call('ZADD', keys.runs, now + SILENCE_MS, job)
  elseif call('ZREM', keys.runs, job) == 0 then
    return
  end
  call('ZREMRANGEBYSCORE', keys.runs, 0, now)
  local list, items, _, total = keys.unsent, {}, unsent_rows()
  local wanted, length = math.min(math.ceil(total / ROWS_PER_ITEM), MOST_ITEMS), call('LLEN', list)
  for i = 1, wanted - length do items[i] = 0 end
  if wanted > length then call('RPUSH', list, unpack(items)) end
  if wanted < length then call('LTRIM', list, length - wanted, -1) end
  call('PEXPIRE', keys.runs, SILENCE_MS)
  call('PEXPIRE', list, SILENCE_MS)
end

return {unsent_rows = unsent_rows, note_unsent = note_unsent}
