#!lua flags=allow-oom
-- Keep each request's reply for at most so many milliseconds from its end; 0 deletes it now.
while has_more() do
  local state, ttl_ms = load_state(take()), take_number()
  if state and state.terminal then
    call('PEXPIRE', reply_key(state.id), ttl_ms, 'LT')
    call('PEXPIRE', state_key(state.id), ttl_ms, 'LT')
  elseif state and tonumber(state.retention) > ttl_ms then
    call('HSET', state_key(state.id), 'retention', ttl_ms)
  end
end
