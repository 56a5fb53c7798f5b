#!lua flags=allow-oom
-- Abort requests; one that no worker holds ends at once. Returns 0 for each unknown id, else 1.
local failures, keys, requests = require('failures'), require('keys'), require('requests')

local known = {}
while has_more() do
  local state = requests.load(take())
  known[#known + 1] = state and 1 or 0
  if state and not state.terminal then
    call('SET', keys.abort(state.id), 1)
    if not failures.settle_unheld(state) then failures.notify_holder(state) end
  end
end
return known
