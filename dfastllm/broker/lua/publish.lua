#!lua flags=allow-oom
-- Add chunks and save progress. Returns 1 for each request that its token still holds, else 0.
local held = {}
while has_more() do
  local id, token, seq, progress, chunks = take(), take(), take_number(), take(), take_chunks()
  local state = held_state(id, token)
  held[#held + 1] = state and save(state, seq, progress, chunks) and 1 or 0
end
return held
