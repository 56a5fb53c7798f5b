-- Writes by the worker that holds a request. Each is {id, token, seq, has progress, chunks, has
-- result, action, ...}, and its progress and result are the script's next arguments.
-- Repeated, a last write finds the token gone and does nothing.
local aborts, channels, keys = require('aborts'), require('channels'), require('keys')
local requests = require('requests')

local LOST, WRITTEN, ABORTED, PUT_BACK = 0, 1, 2, 3

local function load_for_write(id)
  local values = call('HMGET', keys.state(id),
    'token', 'seq', 'job', 'row', 'priority', 'entry', 'fingerprint', 'unlogged', 'size')
  return {id = id, token = values[1], seq = values[2], job = values[3], row = values[4], priority = values[5],
    entry = values[6], fingerprint = values[7], unlogged = values[8], size = values[9]}
end

-- Save a piece of the log together with the chunks that it explains. Writes are numbered, so a
-- repeated one is skipped; after a gap, Redis has lost the one before and this returns false.
local function save(headroom, state, seq, progress, chunks, is_last)
  local saved = tonumber(state.seq or 0)
  if seq ~= saved + 1 then return seq <= saved end
  if state.job and is_last then return true end
  local key, changes = keys.state(state.id), {'seq', string.format('%d', seq)}
  if #chunks > 0 then
    local reply = call('HGET', key, 'reply') or keys.reply(state.id)
    for _, chunk in ipairs(chunks) do
      redis.pcall('XADD', reply, '*', 'type', 'chunk', 'id', state.id, 'data', chunk)
    end
    call('HSETNX', key, 'first_chunk', now_text)
    channels.notify(keys.reply(state.id))
  end
  -- Nobody has seen a row's tokens, so when memory is short its log may stop for this attempt.
  if state.job and (state.unlogged or headroom:is_tight()) then
    put(changes, 'unlogged', '1')
  elseif progress ~= '' then
    call('APPEND', keys.progress(state.id), progress)
    headroom:add(#progress)
  end
  call('HSET', key, unpack(changes))
  return true
end

-- Handing back costs an attempt only if a cause is given: it broke a step in which it was alone.
local function release(worker, state, cause)
  if cause ~= '' and tonumber(state.attempts) >= worker.max_attempts then
    return require('endings').give_up(state, cause, worker.dead_retention)
  end
  if cause ~= '' then state.attempts = call('HINCRBY', keys.state(state.id), 'attempts', '1') end
  call('HDEL', keys.state(state.id), 'token')
  call('ZADD', keys.leases(state.priority), '0', state.id)
  if requests.is_aborted(state) then return require('endings').finish_aborted(state) end
  require('fleet').announce_work(state.priority)
end

-- The request needs more tokens than this worker has or, given 0, this release cannot read it.
local function decline(worker, headroom, state, refusal, details, tokens, own_release)
  if requests.is_aborted(state) then
    require('endings').finish_aborted(state)
    return PUT_BACK
  end
  state.refusal, state.details = refusal, details
  if tokens > 0 then
    state.tokens = tokens
  else
    state.unread_by = (state.unread_by or '') .. '[' .. own_release .. ']'
  end
  call('HSET', keys.state(state.id), 'refusal', refusal, 'details', details,
    'tokens', state.tokens or 0, 'unread_by', state.unread_by or '')
  return require('deferral').defer_or_fail(worker, headroom, state) and PUT_BACK or WRITTEN
end

local function apply(worker, headroom, ended, id, token, seq, has_progress, chunks, has_result, action, ...)
  local progress = has_progress and take() or ''
  local data = has_result and take()
  local state = load_for_write(id)
  if state.token ~= token then return LOST end
  if action == 'save' then
    if not save(headroom, state, seq, progress, chunks) then return LOST end
    return aborts.is_set(state.job, id) and ABORTED or WRITTEN
  elseif action == 'release' then
    if progress ~= '' then save(headroom, state, seq, progress, chunks) end
    release(worker, requests.load(id), ...)
    return WRITTEN
  elseif action == 'decline' then
    return decline(worker, headroom, requests.load(id), ...)
  end
  local class, text = ...
  if not save(headroom, state, seq, progress, chunks, true) then return LOST end
  if state.job and action ~= 'aborted' then
    -- A failed row keeps its payload. A completed one frees that, and its place in stream and lane.
    local freed = text and -#text or 40 + (state.size or #((requests.fields(state) or {}).payload or ''))
    if not headroom:admit_result(state, #data - freed) then
      require('deferral').defer_row(worker, state)
      return PUT_BACK
    end
  end
  local event = {'data', data}
  put(event, 'error', class)
  put(event, 'message', text)
  ended[#ended + 1] = {state.job and state or requests.load(id), action, event}
  return WRITTEN
end

local function apply_all(worker, headroom, writes)
  local ended, found = {}, {}
  for i, write in ipairs(writes) do found[i] = apply(worker, headroom, ended, unpack(write)) end
  if #ended > 0 then require('endings').finish_all(ended) end
  return found
end

return {apply_all = apply_all}
