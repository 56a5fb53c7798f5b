#!lua flags=allow-oom
-- Keep each request's reply for at most so many milliseconds from its end; 0 deletes it now.
local keys, requests = require('keys'), require('requests')

while has_more() do
  local state, ttl_ms = requests.load(take()), take_number()
  if state and state.terminal then
    call('PEXPIRE', keys.reply(state.id), ttl_ms, 'LT')
    call('PEXPIRE', keys.state(state.id), ttl_ms, 'LT')
  elseif state and tonumber(state.retention) > ttl_ms then
    call('HSET', keys.state(state.id), 'retention', ttl_ms)
  end
end
