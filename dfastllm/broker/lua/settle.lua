#!lua flags=allow-oom
-- End the listed requests that are aborted or expired, so that a waiter hears of it with no worker.
--include endings
while has_more() do
  local state = load_state(take())
  if state and not state.terminal then settle_unheld(state) end
end
