#!lua flags=allow-oom
-- End the listed requests that are aborted or expired, so that a waiter hears of it with no worker.
local failures, requests = require('failures'), require('requests')
while has_more() do
  local state = requests.load(take())
  if state and not state.terminal then failures.settle_unheld(state) end
end
