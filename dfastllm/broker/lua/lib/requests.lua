-- Reading a request's state: the fields of its hash, and its `id`.
local keys = require('keys')

local function is_name(text) return #text <= 128 and string.match(text, '^[%w_.-]+$') end
local function entry_time(entry) return tonumber(string.match(entry, '^%d+')) end

local function load(id)
  local flat = call('HGETALL', keys.state(id))
  if #flat == 0 then return nil end
  local state = as_table(flat)
  state.id = id
  return state
end

-- The fields of its entry, which are read once, or nil if that is gone.
local function fields(state)
  if not state.fields then
    local found = call('XRANGE', keys.requests(state.priority), state.entry, state.entry)[1]
    state.fields = found and as_table(found[2])
  end
  return state.fields
end

local function is_aborted(state)
  return call('EXISTS', keys.abort(state.job or state.id)) == 1
end

local function is_held(state)
  return state.token and tonumber(call('ZSCORE', keys.leases(state.priority), state.id) or 0) > now
end

local function has_expired(state)
  return state.deadline and tonumber(state.deadline) <= now and not state.seq
end

local function is_last_attempt(state, worker)
  return tonumber(state.attempts or 1) >= math.max(2, worker.max_attempts)
end

-- The id of a request that was handed back, or whose lease has run out.
local function next_lapsed(priority)
  return call('ZRANGE', keys.leases(priority), '0', now_text, 'BYSCORE', 'LIMIT', '0', '1')[1]
end

return {is_name = is_name, entry_time = entry_time, load = load, fields = fields, is_aborted = is_aborted,
  is_held = is_held, has_expired = has_expired, is_last_attempt = is_last_attempt, next_lapsed = next_lapsed}
