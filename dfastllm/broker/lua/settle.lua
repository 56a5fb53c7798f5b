#!lua flags=allow-oom
-- End the listed requests that are aborted or expired, so that a waiter hears of it with no worker.
local endings, requests = require('endings'), require('requests')
while has_more() do
  local state = requests.load(take())
  if state and not state.terminal then endings.settle_unheld(state) end
end
