-- A worker gives a request up without ending it.
local keys, requests = require('keys'), require('requests')

-- Handing back costs an attempt only if a cause is given: it broke a step in which it was alone.
local function release(worker, state, cause)
  if cause ~= '' and tonumber(state.attempts) >= worker.max_attempts then
    return require('failures').give_up(state, cause, worker.dead_retention)
  end
  if cause ~= '' then state.attempts = call('HINCRBY', keys.state(state.id), 'attempts', '1') end
  call('HDEL', keys.state(state.id), 'token')
  call('ZADD', keys.leases(state.priority), '0', state.id)
  if requests.is_aborted(state) then return require('failures').finish_aborted(state) end
  require('fleet').announce_work(state.priority)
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
  return require('deferral').defer_or_fail(worker, headroom, state)
end

return {release = release, decline = decline}
