-- Leasing one request to the caller, or finding why not.
--include parking

local claim = {requests = {}, ids = {}, bytes = 0, newest = {}, leases = new_batch()}

local jobs = {}
local function job_facts(job)
  if not jobs[job] then
    local facts = {}
    facts.created, facts.announces, facts.grows, facts.held =
      unpack(call('HMGET', job_key(job), 'created', 'announces', 'grows', 'held'))
    jobs[job] = facts
  end
  return jobs[job]
end

local function hand_over(state)
  local submitted, job = entry_time(state.entry), state.job and job_facts(state.job)
  local payload, progress = state.fields.payload, state.seq and call('GET', progress_key(state.id)) or ''
  claim.requests[#claim.requests + 1] = {
    state.id, state.job or '', job and job.created or '', state.entry, payload, progress,
    tonumber(state.priority), tonumber(state.attempts), tonumber(state.seq or 0),
    tonumber(state.starved or 0), tonumber(state.alone or 0), (job or state).announces and 1 or 0,
    now - submitted, state.started - submitted, state.first_chunk and state.first_chunk - submitted or -1,
  }
  claim.ids[#claim.ids + 1] = state.id
  claim.bytes = claim.bytes + #payload + #progress
end

local function is_later(entry, other)
  local time, other_time = entry_time(entry), entry_time(other)
  if time ~= other_time then return time > other_time end
  return #entry > #other or (#entry == #other and entry > other)
end

local function grant(state, starved)
  stop_waiting(state)
  if state.lane or state.unlogged then call('HDEL', state_key(state.id), 'lane', 'unlogged') end
  state.attempts, state.started = state.attempts or '1', state.started or now_text
  state.starved = starved and '1' or state.starved and '0'
  state.alone = is_suspect(state) and '1' or state.alone and '0'
  local stored = {'token', claim.token, 'worker', me.id, 'fingerprint', me.fingerprint, 'priority', state.priority,
    'entry', state.entry, 'attempts', state.attempts, 'started', state.started}
  put(stored, 'starved', state.starved)
  put(stored, 'alone', state.alone)
  put(stored, 'job', state.job)
  put(stored, 'row', state.row)
  -- All that a completed row needs of its entry, which then need not be read again.
  put(stored, 'size', state.job and not state.fields.meta and #state.fields.payload .. '')
  call('HSET', state_key(state.id), unpack(stored))
  claim.leases.add('ZADD', leases_key(state.priority), me.lease_end, state.id)
  local newest = claim.newest[state.priority]
  if not newest or is_later(state.entry, newest) then claim.newest[state.priority] = state.entry end
  claim.has_suspect = state.alone == '1'
  hand_over(state)
end

local function can_run_alone() return claim.is_idle and #claim.ids == 0 end

-- For a request that nobody holds.
local function consider(state, starved)
  if (has_abort_key(state.job or state.id) or state.deadline) and settle_unheld(state) then return end
  if state.refusal and not can_take(me.kind, needs_of(state)) then return leave_or_fail(state) end
  if is_suspect(state) and not can_run_alone() then return park(state) end
  if state.seq and state.fingerprint ~= me.fingerprint then
    if state.first_chunk then return fail(state, 'GenerationError', 'the queue changed its model in mid-stream') end
    call('DEL', progress_key(state.id))  -- nobody has seen these tokens, so it can start again
  end
  grant(state, starved)
end

-- Returns the state of an entry, or nil if it must be dropped.
local function adopt(priority, entry, fields)
  local state = {priority = priority, entry = entry}
  if fields.job then
    local status, _, _, pending_entry = load_row(fields.job, fields.row or '')
    state.id, state.job, state.row = fields.job .. ':' .. (fields.row or ''), fields.job, fields.row
    if status == 'pending' and pending_entry == entry then return load_state(state.id) or state end
    return dead_letter(state, fields, 'its job does not list it', me.dead_retention)
  end
  state.id = fields.id or priority .. '-' .. entry
  if not is_name(state.id) then
    state.id = priority .. '-' .. entry
    return dead_letter(state, fields, 'its id is not 1 to 128 letters, digits, "_", "." or "-"', me.dead_retention)
  end
  local known = load_state(state.id)
  if known and known.entry == entry and known.priority == priority then return known end
  local digest = redis.sha1hex(priority .. (fields.payload or ''))
  if known then
    if known.digest == digest then return nil end
    return dead_letter(state, fields, 'its id belongs to another request', me.dead_retention)
  end
  -- Added by a bare XADD.
  if call('EXISTS', job_key(state.id)) == 1 then
    return dead_letter(state, fields, 'its id belongs to a job', me.dead_retention)
  end
  local stored = {'digest', digest, 'priority', priority, 'entry', entry, 'retention', me.retention}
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
  if #fields.payload > me.max_payload then
    return string.format('the payload has %d bytes, and the limit is %d', #fields.payload, me.max_payload)
  end
  if state.job then return nil end
  if fields.deadline and not state.deadline then return 'deadline is not a time in milliseconds' end
  if fields.reply and not state.reply then return 'reply must start with ' .. reply_key('') end
  local kind = call('TYPE', state.reply or reply_key(state.id)).ok
  if kind ~= 'none' and kind ~= 'stream' then return 'its reply key is not a stream' end
end

-- Returns false if the entry is gone.
local function take_from_lane(priority, entry, starved)
  local fields = find_entry(priority, entry)
  if not fields then return false end
  local state = adopt(priority, entry, fields)
  if not state then return call('XDEL', requests_key(priority), entry) end
  state.fields = fields
  -- Release 0.1 claims without the lanes. What it has taken comes back by way of its lease.
  if state.token then return call('HDEL', state_key(state.id), 'lane') end
  if state.started and not state.lane and call('ZSCORE', leases_key(priority), state.id) then return true end
  local fault = find_fault(state, fields)
  if fault then fail(state, 'ValidationError', fault) else consider(state, starved) end
  return true
end

local function take_lapsed(priority, id, starved)
  local state = load_state(id)
  if not state then return call('ZREM', leases_key(priority), id) end
  if not entry_fields(state) then return fail(state, 'BrokerError', 'its entry was deleted from the queue') end
  if settle_unheld(state) then return end
  if state.token then  -- not handed back: its worker died or froze
    if state.alone == '1' then
      return give_up(state, 'its worker died or hung while running it alone', me.dead_retention)
    elseif me.max_attempts == 1 then  -- which leaves no attempt in which to tell whose fault it was
      return give_up(state, 'its worker died or hung', me.dead_retention)
    end
    state.attempts, state.token = call('HINCRBY', state_key(id), 'attempts', '1'), nil
  elseif state.lane and state.seq and call('EXISTS', lane_key(priority, state.lane)) == 1 then
    return call('ZADD', leases_key(priority), me.lease_end, id)  -- parked, and still in its lane
  end
  consider(state, starved)
end
