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

local function serve(claim, busy)
  local starved = {}
  for i = 2, #busy do
    local since = unserved_since(claim, busy[i])
    if since < now - claim.worker.starvation_ms then starved[#starved + 1] = {busy[i], since} end
  end
  table.sort(starved, function(a, b) return a[2] < b[2] end)
  for _, each in ipairs(starved) do round_robin.serve(claim, each[1], 1, true) end
end

return {serve = serve}
