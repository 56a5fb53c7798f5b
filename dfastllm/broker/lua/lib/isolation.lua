-- A request's last attempt runs alone, so that a crash cannot be a batch mate's fault.
local keys, subqueues = require('keys'), require('subqueues')

-- For a sub-queue of last attempts, which this worker is too busy to take. If no worker is idle,
-- just one drains: it takes nothing of that priority or below. A starved turn starts no drain,
-- since it comes before the more urgent priorities, which would be stopped too.
local function wait_until_idle(claim, priority, queue, starved)
  if call('EXISTS', queue.key) == 0 then
    subqueues.drop(priority, queue.name)
  elseif not starved then
    local worker, draining = claim.worker, call('GET', keys.isolating)
    if draining and draining ~= worker.id then return false end
    call('SET', keys.isolating, worker.id, 'PXAT', worker.lease_end)
    claim.isolating = tonumber(priority)
    -- Only from its second call on, since an idle worker may be about to take the request.
    claim.must_preempt = draining ~= false
  end
  return false
end

-- For a worker that holds one request and has claimed more urgent ones. If that is a last attempt,
-- the worker now hands it back, and a crash before it has done so is not that request's fault.
local function end_isolation(worker)
  local key = keys.state(worker.last_ids)
  local token, alone = unpack(call('HMGET', key, 'token', 'alone'))
  if token == worker.last_token and alone == '1' then call('HSET', key, 'alone', '0') end
end

return {wait_until_idle = wait_until_idle, end_isolation = end_isolation}
