#!lua flags=no-writes
-- Return a single request's state as a flat list of fields, or nothing if it has none.
local keys, requests = require('keys'), require('requests')

local state = requests.load(take())
if not state then return false end
local is_held = requests.is_held(state)
local has_lapsed = state.token and not is_held and not state.terminal
local flat = {'priority', state.priority, 'entry', state.entry, 'age', now - requests.entry_time(state.entry),
  'attempt', tonumber(state.attempts or 1) + (has_lapsed and 1 or 0)}
if state.terminal then
  local reply = state.reply or keys.reply(state.id)
  local found = state.terminal ~= 'unwritable' and call('XRANGE', reply, state.terminal, state.terminal)[1]
  local event = found and as_table(found[2]) or {type = 'failed', message = 'its reply cannot be read'}
  put(flat, 'state', event.type)
  put(flat, 'detail', event.error and event.error .. ': ' .. event.message or event.message)
  put(flat, 'ttl', call('PTTL', keys.state(state.id)))
else
  put(flat, 'state', is_held and 'running' or 'waiting')
  put(flat, 'detail', state.lane and state.refusal)
end
put(flat, 'worker', (is_held or state.terminal) and state.worker)
return flat
