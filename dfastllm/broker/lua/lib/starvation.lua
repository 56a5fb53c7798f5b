-- A priority that has had no turn for too long gets one place, ahead of the more urgent ones.
local keys, requests, round_robin = require('keys'), require('requests'), require('round_robin')

local function unserved_since(claim, priority)
  local served = tonumber(call('HGET', keys.queue, 'served:' .. priority) or 0)
  if served >= now - claim.worker.starvation_ms or requests.next_lapsed(priority) then return served end
  local oldest = now
  for _, queue in ipairs((round_robin.open_subqueues(claim, priority))) do
    local head = call('LINDEX', queue.key, '0')
    oldest = head and math.min(oldest, requests.entry_time(head)) or oldest
  end
  return math.max(served, oldest)
end

-- Add one request to the claim, but none of `held_priority`, to which its worker gives turns itself.
local function serve(claim, busy, held_priority)
  local starved, up_to = {}, #claim.ids + 1
  for i = 2, #busy do
    local since = tonumber(busy[i]) == held_priority and now or unserved_since(claim, busy[i])
    if since < now - claim.worker.starvation_ms then starved[#starved + 1] = {busy[i], since} end
  end
  table.sort(starved, function(a, b) return a[2] < b[2] end)
  for _, each in ipairs(starved) do round_robin.serve(claim, each[1], up_to, true) end
end

return {serve = serve}
