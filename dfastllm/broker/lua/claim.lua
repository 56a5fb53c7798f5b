#!lua flags=allow-oom
-- Lease requests to a worker: a starved class first, then by priority, and within a class those
-- that were handed back or lost before new ones. Repeated with the same token, it returns the
-- same requests. Returns {status, claims, jobs}, where status is 'ok', 'more' (call again at
-- once) or 'unregistered', and jobs is a flat list of ids and what their rows share.
local worker, token, lease_ms = take(), take(), take_number()
local limit, is_idle = take_number(), take() == '1'
local first_priority, last_priority = take_number(), take_number()
local displacing = take_number()  -- a full worker takes only what is more urgent than this
local starvation_ms, max_attempts = take_number(), take_number()
local retention, dead_retention, max_payload = take_number(), take_number(), take_number()

local MAX_DISCARDS, MAX_BYTES = 200, 8 * 1024 * 1024  -- so that no call blocks for long
local IDLE_WORKERS_HEAD_START_MS = 25

local fingerprint, last_token, last_ids =
  unpack(call('HMGET', worker_key(worker), 'fingerprint', 'token', 'ids'))
if not fingerprint then return {'unregistered', {}, {}} end

local claims, ids, jobs, shared = {}, {}, {}, {}
local discards, bytes, is_closed = 0, 0, false

local function job_shared(job)
  if shared[job] == nil then
    shared[job] = call('HGET', job_key(job), 'shared')
    put(jobs, job, shared[job])
  end
  return shared[job]
end

local function hand_over(state, fields)
  local submitted = entry_time(state.entry)
  local progress = state.seq and call('GET', progress_key(state.id)) or ''
  if state.job then job_shared(state.job) end
  claims[#claims + 1] = {
    state.id, state.job or '', state.entry, fields.payload, progress,
    tonumber(state.priority), tonumber(state.attempts), tonumber(state.seq or 0),
    tonumber(state.starved), tonumber(state.alone), now - submitted, state.started - submitted,
    state.first_chunk and state.first_chunk - submitted or -1,
  }
  ids[#ids + 1] = state.id
  bytes = bytes + #fields.payload + #progress
end

if token == last_token then
  for id in string.gmatch(last_ids, '%S+') do
    local state = held_state(id, token)
    local fields = state and entry_fields(state)
    if fields then hand_over(state, fields) end
  end
  return {'more', claims, jobs}
end

local function is_name(text)
  return text and #text <= 128 and string.match(text, '^[%w_.-]+$')
end

-- Returns the state of an entry that has never been claimed, or nil if it must be dropped.
local function adopt(priority, entry, fields)
  local state = {priority = priority, entry = entry}
  if fields.job then
    local status, _, _, pending_entry = load_row(fields.job, fields.row or '')
    state.id, state.job, state.row = fields.job .. ':' .. (fields.row or ''), fields.job, fields.row
    if status == 'pending' and pending_entry == entry then return state end
    dead_letter(state, fields, 'its job does not list it', dead_retention)
    return nil
  end
  state.id = fields.id or priority .. '-' .. entry
  if not is_name(state.id) then
    state.id = priority .. '-' .. entry
    dead_letter(state, fields, 'its id is not 1 to 128 letters, digits, "_", "." or "-"', dead_retention)
    return nil
  end
  local known, digest = load_state(state.id), redis.sha1hex(priority .. (fields.payload or ''))
  if known then
    if known.entry == entry and tonumber(known.priority) == priority then return known end
    if known.digest ~= digest then
      dead_letter(state, fields, 'its id belongs to another request', dead_retention)
    end
    return nil
  end
  -- Added by a bare XADD.
  if call('EXISTS', job_key(state.id)) == 1 then
    dead_letter(state, fields, 'its id belongs to a job', dead_retention)
    return nil
  end
  local stored = {'digest', digest, 'priority', priority, 'entry', entry, 'retention', retention}
  put(stored, 'deadline', tonumber(fields.deadline or '') and fields.deadline)
  local own_replies = reply_key('')
  if fields.reply and string.sub(fields.reply, 1, #own_replies) == own_replies then
    put(stored, 'reply', fields.reply)
  end
  call('HSET', state_key(state.id), unpack(stored))
  return load_state(state.id)
end

local function find_fault(state, fields)
  if not fields.payload then return 'the entry has no payload' end
  if #fields.payload > max_payload then
    return string.format('the payload has %d bytes, and the limit is %d', #fields.payload, max_payload)
  end
  if state.job then return nil end
  if fields.deadline and not state.deadline then return 'deadline is not a time in milliseconds' end
  if fields.reply and not state.reply then return 'reply must start with ' .. reply_key('') end
  local kind = call('TYPE', state.reply or reply_key(state.id)).ok
  if kind ~= 'none' and kind ~= 'stream' then return 'its reply key is not a stream' end
end

local function grant(state, fields, starved)
  stop_waiting(state)
  state.attempts, state.started = state.attempts or 1, state.started or now
  state.starved, state.alone = starved and 1 or 0, state.suspect and 1 or 0
  local stored = {'token', token, 'fingerprint', fingerprint, 'priority', state.priority, 'entry', state.entry}
  for _, name in ipairs({'attempts', 'started', 'starved', 'alone', 'job', 'row'}) do
    put(stored, name, state[name])
  end
  call('HSET', state_key(state.id), unpack(stored))
  call('ZADD', leases_key(state.priority), now + lease_ms, state.id)
  hand_over(state, fields)
end

local function take_new(priority, entry, fields, starved)
  local state = adopt(priority, entry, fields)
  if not state then
    call('XDEL', requests_key(priority), entry)
  elseif not settle_unheld(state) then
    local fault = find_fault(state, fields)
    if fault then fail(state, 'ValidationError', fault) else grant(state, fields, starved) end
  end
end

local function take_again(priority, id, starved)
  local state = load_state(id)
  if not state then return call('ZREM', leases_key(priority), id) end
  local fields = entry_fields(state)
  if not fields then return fail(state, 'BrokerError', 'its entry was deleted from the queue') end
  if settle_unheld(state) then return end

  if state.token then  -- not handed back: its worker died or froze
    if state.alone == '1' then
      return give_up(state, 'its worker died or hung while running it alone', dead_retention)
    elseif max_attempts == 1 then  -- which leaves no attempt in which to tell whose fault it was
      return give_up(state, 'its worker died or hung', dead_retention)
    end
    state.attempts = call('HINCRBY', state_key(id), 'attempts', 1)
    call('HDEL', state_key(id), 'token')
  end
  if state.fingerprint ~= fingerprint and state.seq then
    if state.first_chunk then
      return fail(state, 'GenerationError', 'the queue changed its model in mid-stream')
    end
    call('DEL', progress_key(id))  -- nobody has seen these tokens, so it can start again
  end
  -- Its last attempt runs alone, so that a crash cannot be a batch mate's fault. A busy worker
  -- takes nothing that ranks lower, and so becomes idle.
  state.suspect = tonumber(state.attempts) >= math.max(2, max_attempts)
  is_closed = state.suspect
  if not state.suspect or (is_idle and #claims == 0) then grant(state, fields, starved) end
end

local function serve(priority, up_to, starved)
  local at_start = #claims
  local newest = displacing and live_workers() > 1 and now - IDLE_WORKERS_HEAD_START_MS or math.huge
  while #claims < up_to and discards < MAX_DISCARDS and bytes < MAX_BYTES and not is_closed do
    local before, lapsed = #claims, next_lapsed(priority)
    if lapsed then
      take_again(priority, lapsed, starved)
    else
      local found = next_new(priority)
      if not found or entry_time(found[1]) > newest then break end
      take_new(priority, found[1], as_table(found[2]), starved)
      call('HSET', queue_key, 'cursor:' .. priority, found[1])
    end
    if #claims == before then discards = discards + 1 end
  end
  if #claims > at_start then call('HSET', queue_key, 'served:' .. priority, now) end
end

local function unserved_since(priority)
  local served = tonumber(call('HGET', queue_key, 'served:' .. priority) or 0)
  if next_lapsed(priority) then return served end
  local found = next_new(priority)
  return found and math.max(served, entry_time(found[1])) or now
end

local busy = {}
for priority = first_priority, last_priority do
  if call('EXISTS', leases_key(priority)) == 1 or call('XLEN', requests_key(priority)) > 0 then
    busy[#busy + 1] = priority
  end
end

local starved, since = nil, now - starvation_ms
for i = 2, #busy do
  local unserved = unserved_since(busy[i])
  if unserved < since then starved, since = busy[i], unserved end
end
if starved and not displacing then serve(starved, 1, true) end
for _, priority in ipairs(busy) do
  if not displacing or priority < displacing then serve(priority, limit, false) end
end

if #ids > 0 then call('HSET', worker_key(worker), 'token', token, 'ids', table.concat(ids, ' ')) end
return {(discards >= MAX_DISCARDS or bytes >= MAX_BYTES) and 'more' or 'ok', claims, jobs}
