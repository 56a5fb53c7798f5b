-- Leasing one request to the calling worker, or finding why not. claims.lua describes `claim`.
local caller, keys, requests = require('caller'), require('keys'), require('requests')

local function job_metadata(claim, job)
  if not claim.jobs[job] then
    local values = call('HMGET', keys.job(job), 'created', 'grows', 'held', 'unset')
    claim.jobs[job] = {created = values[1], grows = values[2], held = values[3], unset = values[4]}
  end
  return claim.jobs[job]
end

local function hand_over(claim, state)
  local submitted, job = requests.entry_time(state.entry), state.job and job_metadata(claim, state.job)
  local started = state.started == now_text and now or state.started
  local payload, progress = state.fields.payload, state.seq and call('GET', keys.progress(state.id)) or ''
  claim.requests[#claim.requests + 1] = {
    state.id, state.job or '', job and job.created or '', state.entry, payload, progress,
    tonumber(state.priority), tonumber(state.attempts), tonumber(state.seq or 0),
    tonumber(state.starved or 0), tonumber(state.alone or 0), (job or state.announces) and 1 or 0,
    now - submitted, started - submitted, state.first_chunk and state.first_chunk - submitted or -1,
    (job or state.fields).unset or '', state.signed or '',
  }
  claim.ids[#claim.ids + 1] = state.id
  claim.bytes = claim.bytes + #payload + #progress
end

local function grant(claim, state, starved)
  local worker, key = claim.worker, keys.state(state.id)
  if state.waiting then claim.started[state.priority] = (claim.started[state.priority] or 0) + 1 end
  if state.waiting or state.lane or state.unlogged then call('HDEL', key, 'waiting', 'lane', 'unlogged') end
  state.attempts, state.started = state.attempts or '1', state.started or now_text
  claim.has_last_attempt = requests.is_last_attempt(state, worker)
  state.alone = claim.has_last_attempt and '1' or state.alone and '0'
  -- A last attempt gets a time slice too, since it may be long before a worker is idle again.
  state.starved = (starved or claim.has_last_attempt) and '1' or state.starved and '0'
  local optional = state.job and {'job', state.job, 'row', state.row, 'priority', state.priority, 'entry', state.entry}
    or {}
  put(optional, 'starved', state.starved)
  put(optional, 'alone', state.alone)
  -- All that a completed row needs of its entry, which then need not be read again.
  put(optional, 'size', state.job and not state.fields.meta and string.format('%d', #state.fields.payload))
  call('HSET', key, 'token', claim.token, 'worker', worker.id, 'fingerprint', worker.fingerprint,
    'attempts', state.attempts, 'started', state.started, unpack(optional))
  claim.leases:add('ZADD', keys.leases(state.priority), worker.lease_end, state.id)
  hand_over(claim, state)
end

local function can_run_alone(claim) return claim.is_idle and #claim.ids == 0 end

-- For a request that nobody holds.
local function consider(claim, state, starved)
  local worker = claim.worker
  local must_end = caller.is_aborted(state.job, state.id) or requests.has_expired(state)
  if must_end and require('failures').settle_unheld(state) then return end
  if state.refusal and not require('fleet').can_take(claim.kind, require('deferral').needs_of(state)) then
    return require('deferral').defer_or_fail(worker, claim.headroom, state)
  end
  if requests.is_last_attempt(state, worker) and not can_run_alone(claim) then
    return require('deferral').defer(worker, state)
  end
  if state.seq and state.fingerprint ~= worker.fingerprint then
    if state.first_chunk then
      return require('failures').fail(state, 'GenerationError', 'the queue changed its model in mid-stream')
    end
    call('DEL', keys.progress(state.id))  -- nobody has seen these tokens, so it can start again
  end
  grant(claim, state, starved)
end

-- Return the fields of a sub-queue's entries, or false for one that is gone, until they hold
-- `most_bytes`. Small entries are read a page at a time, as long as they lie side by side.
local function read_entries(priority, entries, most_bytes)
  local PAGE, SMALL_BYTES = 16, 4096
  local found, count = {}, 1
  while #found < #entries and most_bytes > 0 do
    local before, bytes = #found, 0
    count = math.min(count, #entries - before)
    local page = call('XRANGE', keys.requests(priority), entries[before + 1], '+', 'COUNT', string.format('%d', count))
    for _, entry in ipairs(page) do
      if entry[1] == entries[#found + 1] then
        local fields = as_table(entry[2])
        found[#found + 1], bytes = fields, bytes + #(fields.payload or '')
      end
    end
    count = #found == before + count and bytes < SMALL_BYTES * count and PAGE or 1
    most_bytes = most_bytes - bytes
    if #found == before then found[before + 1] = false end
  end
  return found
end

-- Return a first state for each entry that was read, or false if it is gone. For a row, `listed`
-- is its job's record of it, and `is_new` says that Redis has no state for it.
local function first_states(priority, own_job, entries, most_bytes)
  local states, seen, of_job, numbers, state_keys = {}, {}, {}, {}, {}
  for i, fields in ipairs(read_entries(priority, entries, most_bytes)) do
    local entry = entries[i]
    fields = not seen[entry] and fields
    local job, row = fields and fields.job, fields and fields.job and (fields.row or '')
    states[i] = fields and {id = job and job .. ':' .. row, job = job, row = row, priority = priority,
      entry = entry, fields = fields, listed = nil, is_new = nil, attempts = nil} or false
    if job == own_job then
      local n = #of_job + 1
      of_job[n], numbers[n], state_keys[n] = states[i], row, keys.state(states[i].id)
    end
    seen[entry] = true
  end
  if #of_job > 0 then
    local are_new = call('EXISTS', unpack(state_keys)) == 0
    for i, value in ipairs(require('rows').load(own_job, numbers)) do
      of_job[i].listed, of_job[i].is_new = value, are_new
    end
  end
  return states
end

-- Give a state to a request that a bare XADD has added. Returns it, or nil if the entry must be dropped.
local function adopt(worker, state)
  local priority, entry, fields = state.priority, state.entry, state.fields
  local function refuse(reason) require('failures').dead_letter(state, fields, reason, worker.dead_retention) end
  state.id = fields.id or priority .. '-' .. entry
  if not requests.is_name(state.id) then
    state.id = priority .. '-' .. entry
    return refuse('its id is not 1 to 128 letters, digits, "_", "." or "-"')
  end
  local known = requests.load(state.id)
  if known and known.entry == entry and known.priority == priority then return known end
  local digest = redis.sha1hex(priority .. (fields.payload or ''))
  if known and known.digest == digest then return nil end
  if known then return refuse('its id belongs to another request') end
  if call('EXISTS', keys.job(state.id)) == 1 then return refuse('its id belongs to a job') end

  local stored = {'digest', digest, 'priority', priority, 'entry', entry, 'retention', worker.retention}
  put(stored, 'deadline', tonumber(fields.deadline or '') and fields.deadline)
  local own_replies = keys.reply('')
  if fields.reply and string.sub(fields.reply, 1, #own_replies) == own_replies then
    put(stored, 'reply', fields.reply)
  end
  call('HSET', keys.state(state.id), unpack(stored))
  return requests.load(state.id)
end

-- Returns all that is known of an entry's request, or nil if the entry must be dropped.
local function known_state(worker, state)
  if state.job then
    local status, _, _, pending_entry = require('rows').parse(state.listed)
    if status == 'pending' and pending_entry == state.entry then
      return not state.is_new and requests.load(state.id) or state
    end
    return require('failures').dead_letter(state, state.fields, 'its job does not list it', worker.dead_retention)
  end
  local known = state.fields.id and requests.load(state.fields.id)
  if known and known.entry == state.entry and known.priority == state.priority then return known end
  return adopt(worker, state)
end

local function find_fault(worker, state, fields)
  if not fields.payload then return 'the entry has no payload' end
  if #fields.payload > worker.max_payload then
    return string.format('the payload has %d bytes, and the limit is %d', #fields.payload, worker.max_payload)
  end
  if state.job then return nil end
  if fields.deadline and not state.deadline then return 'deadline is not a time in milliseconds' end
  if fields.reply and not state.reply then return 'reply must start with ' .. keys.reply('') end
  local kind = state.announces and 'none' or call('TYPE', state.reply or keys.reply(state.id)).ok
  if kind ~= 'none' and kind ~= 'stream' then return 'its reply key is not a stream' end
end

local function take_waiting(claim, first_state, starved)
  local priority, fields, state = first_state.priority, first_state.fields, known_state(claim.worker, first_state)
  if not state then return call('XDEL', keys.requests(priority), first_state.entry) end
  state.fields = fields
  -- A sub-queue may list a request that was claimed already. That one comes back by way of its lease.
  if state.token then return call('HDEL', keys.state(state.id), 'lane') end
  if state.started and not state.lane and call('ZSCORE', keys.leases(priority), state.id) then return end
  local fault = find_fault(claim.worker, state, fields)
  if fault then return require('failures').fail(state, 'ValidationError', fault) end
  consider(claim, state, starved)
end

local function take_lapsed(claim, priority, id, starved)
  local failures, worker, state = require('failures'), claim.worker, requests.load(id)
  if not state then return call('ZREM', keys.leases(priority), id) end
  if not requests.fields(state) then
    return failures.fail(state, 'BrokerError', 'its entry was deleted from the queue')
  end
  if failures.settle_unheld(state) then return end
  if state.token then  -- not handed back: its worker died or froze
    if state.alone == '1' then
      return failures.give_up(state, 'its worker died or hung while running it alone', worker.dead_retention)
    elseif worker.max_attempts == 1 then  -- which leaves no attempt in which to tell whose fault it was
      return failures.give_up(state, 'its worker died or hung', worker.dead_retention)
    end
    state.attempts, state.token = call('HINCRBY', keys.state(id), 'attempts', '1'), nil
  end
  consider(claim, state, starved)
end

return {job_metadata = job_metadata, hand_over = hand_over, can_run_alone = can_run_alone,
  first_states = first_states, take_waiting = take_waiting, take_lapsed = take_lapsed}
