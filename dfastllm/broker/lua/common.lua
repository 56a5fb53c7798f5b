-- Put before every script. KEYS[1] is the queue's prefix, and under it:
--
--   requests:P       stream  waiting and running entries of priority P; deleted as they finish
--   leases:P         zset    claimed request -> when its lease ends; 0 once it is handed back
--   queue            hash    cursor:P (last entry claimed), waiting:P (a count), served:P (a time),
--                            worker (the last one's description, which outlives it)
--   request:ID       hash    a request's state; a row's ID is JOB:ROW, and starts at its first claim
--   progress:ID      string  the log of its committed tokens; only ever appended to
--   reply:ID         stream  its chunks, then one terminal event
--   abort:ID         string  aborts a request, or all the rows of job ID; so no id names both
--   jobs             zset    job -> when it expires; +inf while it has pending rows
--   job:JOB          hash    what its rows share, and their counts by state
--   job:JOB:rows     hash    row -> "state digest priority entry"; the entry is its result, once final
--   job:JOB:results  stream  its rows' terminal events
--   runs             zset    a windowed job -> when its producer counts as gone
--   unsent           list    an item for each 1,000 rows that those jobs have yet to send, for KEDA
--   workers          zset    worker -> when it counts as gone
--   worker:ID        hash    its model's fingerprint, its load and its last claim
--   dead             stream  entries that were given up
--
-- Gateways keep these under their first queue. OWNER is a hash of an API key.
--
--   file:OWNER:ID    hash    info, expires, its chunks by number, and readers (batches that need it)
--   batch:OWNER:ID   hash    info, expires, cancelled (a time), closed, input (a key) and token
--   file:OWNER, batch:OWNER  zset  the ids, which sort by age
--   open-batches     zset    an unfinished batch's key -> when its lease ends, or it is next due
--   once:OWNER:HASH  hash    what an Idempotency-Key was first used for
--   rate:OWNER       string  when the owner's allowance is whole again
--
-- Nothing unfinished has a TTL, and everything finished has one. A failing script is not undone,
-- so each checks before it writes, and deletes the request's entry last. Payloads are never
-- decoded here.

local prefix = KEYS[1]
local call = redis.call

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local num_taken = 0
local function take()
  num_taken = num_taken + 1
  return ARGV[num_taken]
end
local function take_number() return tonumber(take()) end
local function has_more() return num_taken < #ARGV end

local queue_key, jobs_key = prefix .. 'queue', prefix .. 'jobs'
local workers_key, dead_key = prefix .. 'workers', prefix .. 'dead'
local function requests_key(priority) return prefix .. 'requests:' .. priority end
local function leases_key(priority) return prefix .. 'leases:' .. priority end
local function state_key(id) return prefix .. 'request:' .. id end
local function progress_key(id) return prefix .. 'progress:' .. id end
local function reply_key(id) return prefix .. 'reply:' .. id end
local function abort_key(id) return prefix .. 'abort:' .. id end
local function worker_key(id) return prefix .. 'worker:' .. id end
local function job_key(job) return prefix .. 'job:' .. job end
local function rows_key(job) return prefix .. 'job:' .. job .. ':rows' end
local function results_key(job) return prefix .. 'job:' .. job .. ':results' end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function put(flat, name, value)
  if value then
    flat[#flat + 1] = name
    flat[#flat + 1] = value
  end
end

local function entry_time(entry) return tonumber(string.match(entry, '^%d+')) end
local function live_workers() return call('ZCOUNT', workers_key, now, '+inf') end

local function worker_descriptions()
  local found = {}
  for _, worker in ipairs(call('ZRANGE', workers_key, now, '+inf', 'BYSCORE')) do
    found[#found + 1] = call('HGET', worker_key(worker), 'info') or nil
  end
  return found
end

-- Only a hint: listeners also poll, so an ACL that forbids channels costs time and nothing else.
local rung = {}
local function notify(channel)
  if not rung[channel] then
    rung[channel] = true
    redis.pcall('PUBLISH', channel, '')
  end
end
local function notify_workers() notify(prefix .. 'work') end

-- Returns bytes used and the limit, if a share of the limit is reached.
local function memory_pressure(share)
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return nil end
  local used = tonumber(string.match(info, '\nused_memory:(%d+)'))
  local limit = tonumber(string.match(info, '\nmaxmemory:(%d+)'))
  if used and limit and limit > 0 and used >= share * limit then return used, limit end
end

local function load_state(id)
  local flat = call('HGETALL', state_key(id))
  if #flat == 0 then return nil end
  local state = as_table(flat)
  state.id = id
  return state
end

-- The state of a request, if this token still holds it.
local function held_state(id, token)
  local state = load_state(id)
  if state and state.token == token then return state end
end

local function entry_fields(state)
  local found = call('XRANGE', requests_key(state.priority), state.entry, state.entry)[1]
  return found and as_table(found[2])
end

local function next_lapsed(priority)
  return call('ZRANGE', leases_key(priority), 0, now, 'BYSCORE', 'LIMIT', 0, 1)[1]
end

-- Entries up to the cursor are leased, so with no lease the stream is read from its start.
local function next_new(priority)
  local leased = call('EXISTS', leases_key(priority)) == 1
  local cursor = leased and call('HGET', queue_key, 'cursor:' .. priority)
  return call('XRANGE', requests_key(priority), cursor and '(' .. cursor or '-', '+', 'COUNT', 1)[1]
end

local function stop_waiting(state)
  if state.waiting then
    call('HINCRBY', queue_key, 'waiting:' .. state.priority, -1)
    call('HDEL', state_key(state.id), 'waiting')
    state.waiting = nil
  end
end

-- Jobs ------------------------------------------------------------------------------------------

local row_bytes_moved = 0  -- by this script

local function load_row(job, row)
  local value = call('HGET', rows_key(job), row)
  if not value then return nil end
  return string.match(value, '^(%S+) (%S+) (%S+) (%S+)$')
end

local function store_row(job, row, status, digest, priority, entry)
  call('HSET', rows_key(job), row, status .. ' ' .. digest .. ' ' .. priority .. ' ' .. entry)
end

local function enqueue_row(job, row, digest, priority, payload, meta)
  local fields = {'job', job, 'row', row, 'payload', payload}
  put(fields, 'meta', meta ~= '' and meta)
  row_bytes_moved = row_bytes_moved + #payload + #meta
  local entry = call('XADD', requests_key(priority), '*', unpack(fields))
  store_row(job, row, 'pending', digest, priority, entry)
  notify_workers()
end

-- A job expires only while it has no pending row. Its abort lasts while more rows may come.
local function update_job_expiry(job)
  local pending, retention, total = unpack(call('HMGET', job_key(job), 'pending', 'retention', 'total'))
  local expiry = tonumber(pending) == 0 and now + retention
  if expiry and total then call('DEL', abort_key(job)) end
  for _, key in ipairs({job_key(job), rows_key(job), results_key(job), abort_key(job)}) do
    if expiry then call('PEXPIREAT', key, expiry) else call('PERSIST', key) end
  end
  call('ZREMRANGEBYSCORE', jobs_key, 0, now)
  call('ZADD', jobs_key, expiry or '+inf', job)
  local latest = tonumber(call('ZRANGE', jobs_key, -1, -1, 'WITHSCORES')[2])
  if latest and latest < math.huge then
    call('PEXPIREAT', jobs_key, latest)
  else
    call('PERSIST', jobs_key)
  end
end

local runs_key = prefix .. 'runs'

-- The rows that live producers have yet to send, by priority, and in all.
local function unsent_rows()
  local counts, total = {}, 0
  for _, job in ipairs(call('ZRANGE', runs_key, now, '+inf', 'BYSCORE')) do
    local unsent, priority = unpack(call('HMGET', job_key(job), 'unsent', 'priority'))
    if unsent and priority then
      counts[tonumber(priority)], total = (counts[tonumber(priority)] or 0) + unsent, total + unsent
    end
  end
  return counts, total
end

-- Note what a windowed job has yet to send; with no count, that it is over. KEDA can read only a
-- key's length, so the sum is also kept as the length of a list.
local function note_unsent(job, count)
  local SILENCE_MS, ROWS_PER_ITEM, MOST_ITEMS = 30000, 1000, 5000
  if count then
    call('HSET', job_key(job), 'unsent', count)
    call('ZADD', runs_key, now + SILENCE_MS, job)
  elseif call('ZREM', runs_key, job) == 0 then
    return
  end
  call('ZREMRANGEBYSCORE', runs_key, 0, now)
  local list, items, _, total = prefix .. 'unsent', {}, unsent_rows()
  local wanted, length = math.min(math.ceil(total / ROWS_PER_ITEM), MOST_ITEMS), call('LLEN', list)
  for i = 1, wanted - length do items[i] = 0 end
  if wanted > length then call('RPUSH', list, unpack(items)) end
  if wanted < length then call('LTRIM', list, length - wanted, -1) end
  call('PEXPIRE', runs_key, SILENCE_MS)
  call('PEXPIRE', list, SILENCE_MS)
end

-- Ending a request ------------------------------------------------------------------------------

local function dead_letter(state, fields, reason, retention)
  local letter = {'id', state.id, 'priority', state.priority, 'reason', reason}
  put(letter, 'payload', fields and fields.payload)
  call('XADD', dead_key, '*', unpack(letter))
  -- Older letters may be owed more time than this one. register.lua trims them.
  if call('PTTL', dead_key) < retention then call('PEXPIRE', dead_key, retention) end
end

local function forget(state)
  call('DEL', progress_key(state.id))
  call('ZREM', leases_key(state.priority), state.id)
  call('XDEL', requests_key(state.priority), state.entry)
end

local function finish_row(state, status, event)
  local job, fields = state.job, entry_fields(state) or {}
  local row_status, digest = load_row(job, state.row)
  row_bytes_moved = row_bytes_moved + #(fields.payload or '') + #(fields.meta or '')
  if row_status == 'pending' then
    put(event, 'meta', fields.meta)
    put(event, 'request', status ~= 'completed' and fields.payload)  -- for a retry
    local result = call('XADD', results_key(job), '*', 'type', status, 'row', state.row, unpack(event))
    store_row(job, state.row, status, digest, state.priority, result)
    call('HINCRBY', job_key(job), status, 1)
    if call('HINCRBY', job_key(job), 'pending', -1) == 0 then update_job_expiry(job) end
    notify(results_key(job))
  end
  call('DEL', state_key(state.id))
end

local function finish_request(state, status, event)
  local reply, expiry = state.reply or reply_key(state.id), now + state.retention
  local terminal = redis.pcall('XADD', reply, '*', 'type', status, 'id', state.id, unpack(event))
  if type(terminal) == 'string' then
    call('PEXPIREAT', reply, expiry)
  else
    dead_letter(state, entry_fields(state), 'its reply key is not a stream', tonumber(state.retention))
    terminal = 'unwritable'
  end
  stop_waiting(state)
  call('HSET', state_key(state.id), 'terminal', terminal)
  call('HDEL', state_key(state.id), 'token')
  call('PEXPIREAT', state_key(state.id), expiry)
  call('DEL', abort_key(state.id))
  notify(reply_key(state.id))
end

-- Write the one terminal event. `event` is a flat list of its fields.
local function finish(state, status, event)
  put(event, 'fingerprint', state.fingerprint)
  if state.job then finish_row(state, status, event) else finish_request(state, status, event) end
  forget(state)
end

local function fail(state, class, message)
  finish(state, 'failed', {'error', class, 'message', message})
end

-- The reader builds the partial answer from the request and its log.
local function finish_aborted(state)
  local event = {'attempts', state.attempts or 1}
  put(event, 'progress', call('GET', progress_key(state.id)))
  put(event, 'request', not state.job and (entry_fields(state) or {}).payload)
  finish(state, 'aborted', event)
end

local function is_aborted(state)
  return call('EXISTS', abort_key(state.job or state.id)) == 1
end

-- End a request that no worker holds, if it is aborted or expired. Returns whether it ended.
local function settle_unheld(state)
  local lease = call('ZSCORE', leases_key(state.priority), state.id)
  if lease and tonumber(lease) > now then return false end
  if is_aborted(state) then
    finish_aborted(state)
  elseif state.deadline and tonumber(state.deadline) <= now and not state.seq then
    local cause = live_workers() == 0 and ': no worker serves this queue' or ''
    fail(state, 'TimeoutError', 'the request expired before a worker started it' .. cause)
  else
    return false
  end
  return true
end

local function give_up(state, cause, dead_retention)
  local message = string.format('given up after %d attempts: %s', state.attempts, cause)
  dead_letter(state, entry_fields(state), message, dead_retention)
  fail(state, 'GenerationError', message)
end

-- Writes by the worker that holds a request -----------------------------------------------------

-- Takes a count and that many chunks from ARGV.
local function take_chunks()
  local chunks = {}
  for i = 1, take_number() do chunks[i] = take() end
  return chunks
end

-- Save a piece of the log together with the chunks that it explains. Writes are numbered, so a
-- repeated one is skipped; after a gap, Redis has lost the one before and this returns false.
local function save(state, seq, progress, chunks)
  local saved = tonumber(state.seq or 0)
  if seq ~= saved + 1 then return seq <= saved end
  for _, chunk in ipairs(chunks) do
    local reply = state.reply or reply_key(state.id)
    redis.pcall('XADD', reply, '*', 'type', 'chunk', 'id', state.id, 'data', chunk)
  end
  if #chunks > 0 then
    call('HSETNX', state_key(state.id), 'first_chunk', now)
    notify(reply_key(state.id))
  end
  if progress ~= '' then call('APPEND', progress_key(state.id), progress) end
  call('HSET', state_key(state.id), 'seq', seq)
  return true
end
