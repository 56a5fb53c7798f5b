-- Leaving a request for another worker. Its state says what it is known to need: `tokens`, and a
-- release that is not in `unread_by`. `refusal` and `details` are its error if nobody has that.
local fleet, keys, requests = require('fleet'), require('keys'), require('requests')
local subqueues = require('subqueues')

local function can_anyone_take(worker, priority, tokens, unread_by)
  if not worker.fingerprint then return true end  -- back from an outage, as others may be soon
  for _, kind in ipairs(fleet.live_kinds()) do
    if fleet.can_take(kind, priority, tokens, unread_by) then return true end
  end
  return tonumber(call('HGET', keys.queue, 'regrouping') or 0) > now  -- the recovery grace period
end

local function needs_of(state) return tonumber(state.priority), tonumber(state.tokens or 0), state.unread_by or '' end

-- Put a request that nobody holds in the sub-queue for its needs.
local function defer(worker, state, push)
  local priority, tokens, unread_by = needs_of(state)
  local budget = worker.kind and fleet.parse_kind(worker.kind).tokens or 0
  local floor = math.max(tonumber(state.floor or 0), budget < tokens and budget or 0)
  local name = subqueues.name_for(state.job or '', floor, requests.is_last_attempt(state, worker), unread_by)
  call('HSET', keys.state(state.id), 'lane', name, 'floor', floor)
  call('HDEL', keys.state(state.id), 'token')
  call('ZREM', keys.leases(priority), state.id)
  subqueues.join(priority, name, {state.entry}, push)
  if name ~= state.job then fleet.announce_work(priority, tokens, unread_by) end
end

-- For a row whose result does not fit. It runs again later.
local function defer_row(worker, state)
  call('DEL', keys.progress(state.id))
  call('HDEL', keys.state(state.id), 'seq')
  defer(worker, requests.load(state.id), 'LPUSH')
end

-- For a request that this worker cannot take. Returns whether it goes on waiting.
local function defer_or_fail(worker, headroom, state)
  if can_anyone_take(worker, needs_of(state)) then
    defer(worker, state)
    return true
  end
  if state.job and not headroom:admit_result(state, #state.refusal + #state.details) then
    defer_row(worker, state)
    return true
  end
  local others = #fleet.live_kinds() > 1 and ' (no other live worker can take it either)' or ''
  require('failures').fail(state, 'ValidationError', state.refusal .. others, state.details)
  return false
end

-- Handing back costs an attempt only if a cause is given: it broke a step in which it was alone.
local function release(worker, state, cause)
  if cause ~= '' and tonumber(state.attempts) >= worker.max_attempts then
    return require('failures').give_up(state, cause, worker.dead_retention)
  end
  if cause ~= '' then state.attempts = call('HINCRBY', keys.state(state.id), 'attempts', '1') end
  call('HDEL', keys.state(state.id), 'token')
  call('ZADD', keys.leases(state.priority), '0', state.id)
  if requests.is_aborted(state) then return require('failures').finish_aborted(state) end
  fleet.announce_work(state.priority)
end

-- The request needs more tokens than this worker has or, given 0, this release cannot read it.
-- Returns false if it has failed for that.
local function decline(worker, headroom, state, refusal, details, tokens, own_release)
  if requests.is_aborted(state) then
    require('failures').finish_aborted(state)
    return true
  end
  state.refusal, state.details = refusal, details
  if tokens > 0 then
    state.tokens = tokens
  else
    state.unread_by = (state.unread_by or '') .. '[' .. own_release .. ']'
  end
  call('HSET', keys.state(state.id), 'refusal', refusal, 'details', details,
    'tokens', state.tokens or 0, 'unread_by', state.unread_by or '')
  return defer_or_fail(worker, headroom, state)
end

return {can_anyone_take = can_anyone_take, needs_of = needs_of, defer = defer, defer_row = defer_row,
  defer_or_fail = defer_or_fail, release = release, decline = decline}
