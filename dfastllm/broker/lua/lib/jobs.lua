-- A job as a whole: its status, what it has yet to send, and how long it is kept.
local keys = require('keys')

-- Its fields, without what its rows share, which can be large. Nothing if there is no such job.
local function status(job)
  local names, flat = {'created', 'total', 'pending', 'completed', 'failed', 'aborted', 'last', 'unsent', 'held',
    'duplicates_pending', 'duplicates_completed', 'duplicates_failed', 'duplicates_aborted'}, {}
  local values = call('HMGET', keys.job(job), unpack(names))
  if not values[1] then return false end
  for i, name in ipairs(names) do put(flat, name, values[i]) end
  put(flat, 'ttl', call('PTTL', keys.job(job)))
  put(flat, 'workers', require('fleet').count())
  put(flat, 'has_producer', tonumber(call('ZSCORE', keys.runs, job) or 0) > now and 1)
  return flat
end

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

-- A job expires only while it has no pending row. Its abort lasts while more rows may come.
local function update_expiry(job)
  local pending, retention, total = unpack(call('HMGET', keys.job(job), 'pending', 'retention', 'total'))
  local expiry = tonumber(pending) == 0 and now + retention
  if expiry and total then call('DEL', keys.abort(job)) end
  if expiry then
    require('subqueues').drop_for_job(job)
    call('HDEL', keys.job(job), 'grows', 'held')
  end
  for _, key in ipairs({keys.job(job), keys.rows(job), keys.results(job), keys.abort(job)}) do
    if expiry then call('PEXPIREAT', key, expiry) else call('PERSIST', key) end
  end
  call('ZREMRANGEBYSCORE', keys.jobs, 0, now)
  call('ZADD', keys.jobs, expiry or '+inf', job)
  local latest = tonumber(call('ZRANGE', keys.jobs, -1, -1, 'WITHSCORES')[2])
  if latest and latest < math.huge then
    call('PEXPIREAT', keys.jobs, latest)
  else
    call('PERSIST', keys.jobs)
  end
end

return {status = status, unsent_rows = unsent_rows, note_unsent = note_unsent, update_expiry = update_expiry}
