#!lua flags=allow-oom
-- Add the last chunks and the terminal event. Repeated, it finds the token gone and does nothing.
local held = {}
while has_more() do
  local id, token, seq, progress, chunks = take(), take(), take_number(), take(), take_chunks()
  local status, class, message, data = take(), take(), take(), take()
  local state = held_state(id, token)
  held[#held + 1] = state and save(state, seq, progress, chunks) and 1 or 0
  if held[#held] == 1 then
    local event = {'data', data}
    put(event, 'error', class ~= '' and class)
    put(event, 'message', class ~= '' and message)
    finish(state, status, event)
  end
end
return held
