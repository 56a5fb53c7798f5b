#!lua flags=allow-oom
-- Hand requests back with their progress. That costs an attempt only if a cause is given, which
-- means that the request broke a step in which it was alone.
local max_attempts, dead_retention = take_number(), take_number()

local held = {}
while has_more() do
  local id, token, seq, progress, chunks = take(), take(), take_number(), take(), take_chunks()
  local cause = take()
  local state = held_state(id, token)
  held[#held + 1] = state and 1 or 0
  if state then
    if progress ~= '' then save(state, seq, progress, chunks) end
    if cause ~= '' and tonumber(state.attempts) >= max_attempts then
      give_up(state, cause, dead_retention)
    else
      if cause ~= '' then call('HINCRBY', state_key(id), 'attempts', 1) end
      call('HDEL', state_key(id), 'token')
      call('ZADD', leases_key(state.priority), 0, id)
      notify_workers()
    end
  end
end
return held
