#!lua flags=allow-oom
-- Abort requests; one that no worker holds ends at once. Returns 0 for each unknown id, else 1.
--include endings
local known = {}
while has_more() do
  local state = load_state(take())
  known[#known + 1] = state and 1 or 0
  if state and not state.terminal then
    call('SET', abort_key(state.id), 1)
    if not settle_unheld(state) then notify_holder(state) end
  end
end
return known
