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

return {can_anyone_take = can_anyone_take, needs_of = needs_of, defer = defer, defer_row = defer_row,
  defer_or_fail = defer_or_fail}
