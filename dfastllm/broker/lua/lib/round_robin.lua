-- Serving one priority: what was handed back or lost, and then each sub-queue in turn. claims.lua
-- describes `claim`.
local fleet, grants, keys = require('fleet'), require('grants'), require('keys')
local requests, subqueues = require('requests'), require('subqueues')

local MAX_TURN = 1000  -- so that no call blocks for long
-- A worker stops sorting out a job's rows while this many wait for another.
local MAX_DEFERRED = 1000

local function is_held_back(claim, job)
  local metadata = grants.job_metadata(claim, job)
  local is_held = metadata.grows and not require('caller').is_aborted(job) and claim.headroom:holds_back(job)
  if is_held and not metadata.held then call('HSET', keys.job(job), 'held', '1') end
  if metadata.held and not is_held then call('HDEL', keys.job(job), 'held') end
  metadata.held = is_held
  return is_held
end

-- A job that has ended leaves its empty sub-queues in the order, where they could fill the page.
local function first_page(claim, priority)
  local names = subqueues.first_page(priority)
  if #names < subqueues.PAGE or claim:is_spent() then return names end
  local before = claim.discards
  for _, name in ipairs(names) do
    if call('EXISTS', keys.subqueue(priority, name)) == 0 then
      subqueues.drop(priority, name)
      claim.discards = claim.discards + 1
    end
  end
  return claim.discards == before and names or first_page(claim, priority)
end

-- The sub-queues from which this worker may take, or whose requests no live worker can take.
local function open_subqueues(claim, priority)
  local names, open, is_crowded = first_page(claim, priority), {}, {}
  for _, name in ipairs(names) do
    local queue, number = subqueues.parse(name), tonumber(priority)
    local tokens = queue.floor > 0 and queue.floor + 1 or 0
    queue.key = keys.subqueue(priority, name)
    queue.is_mine = fleet.can_take(claim.kind, number, tokens, queue.unread_by)
    local is_open = queue.is_mine
      or not require('deferral').can_anyone_take(claim.worker, number, tokens, queue.unread_by)
    if not is_open and queue.job ~= '' and call('LLEN', queue.key) >= MAX_DEFERRED then is_crowded[queue.job] = true end
    is_open = is_open and not (queue.job ~= '' and is_held_back(claim, queue.job))
    -- Last attempts come first, or a worker would never be alone for them.
    if is_open then table.insert(open, queue.alone and 1 or #open + 1, queue) end
    -- Or it would hide those behind it.
    if #names == subqueues.PAGE and not is_open then subqueues.send_to_back(priority, name) end
  end
  for i = #open, 1, -1 do
    if is_crowded[open[i].name] then table.remove(open, i) end
  end
  return open, #names
end

-- A request's last attempt runs alone, so that a crash cannot be a batch mate's fault. This is for
-- a sub-queue of those, which this worker is too busy to take. If no worker is idle, just one
-- drains: it takes nothing of that priority or below. A starved turn starts no drain, since it
-- comes before the more urgent priorities, which would be stopped too.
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

-- Take up to `count` entries from a sub-queue. Returns whether it has more for this worker.
local function take_turn(claim, priority, queue, count, up_to, starved)
  if queue.alone and queue.is_mine and not grants.can_run_alone(claim) then
    return wait_until_idle(claim, priority, queue, starved)
  end
  count = math.min(count, MAX_TURN)
  local entries, at_start = call('LPOP', queue.key, string.format('%d', count)) or {}, #claim.ids
  local states, is_stale = grants.first_states(priority, queue.job, entries, claim:bytes_left()), false
  local is_empty = #entries < count
  for i = 1, #entries do
    if i > #states or not claim:wants(up_to) then
      for j = #entries, i, -1 do call('LPUSH', queue.key, entries[j]) end
      break
    end
    local before = #claim.ids
    is_stale = not states[i]
    if states[i] then grants.take_waiting(claim, states[i], starved) end
    if #claim.ids == before then claim.discards = claim.discards + 1 end
  end
  claim.leases:run()
  if not is_empty or #claim.ids - at_start < #entries then is_empty = call('EXISTS', queue.key) == 0 end
  local is_over = is_stale and queue.job ~= '' and tonumber(call('HGET', keys.job(queue.job), 'pending') or 0) == 0
  -- If the priority's last entry has just ended, ids that were pushed back have no turn any more.
  if is_empty or is_over or (#claim.ids == at_start and call('XLEN', keys.requests(priority)) == 0) then
    subqueues.drop(priority, queue.name)
    return false
  end
  return true
end

local function take_turns(claim, priority, open, has_rivals, up_to, starved)
  while #open > 0 and claim:wants(up_to) do
    local next_round = {}
    for i, queue in ipairs(open) do
      local share = math.ceil((up_to - #claim.ids) / (#open - i + 1))
      if claim:wants(up_to) and take_turn(claim, priority, queue, share, up_to, starved) then
        next_round[#next_round + 1] = queue
        if has_rivals and not queue.alone then subqueues.send_to_back(priority, queue.name) end
      end
    end
    open = next_round
  end
end

-- Add to the claim until it has `up_to` requests.
local function serve(claim, priority, up_to, starved)
  local at_start = #claim.ids
  while claim:wants(up_to) do
    local before, lapsed = #claim.ids, requests.next_lapsed(priority)
    if not lapsed then break end
    grants.take_lapsed(claim, priority, lapsed, starved)
    claim.leases:run()
    if #claim.ids == before then claim.discards = claim.discards + 1 end
  end
  while claim:wants(up_to) do
    local num_looked_at = #claim.ids + claim.discards
    local open, num_seen = open_subqueues(claim, priority)
    take_turns(claim, priority, open, num_seen > 1, up_to, starved)
    -- Entries that are in no sub-queue and have no lease, as after a key was deleted by hand.
    if num_seen == 0 and call('EXISTS', keys.leases(priority)) == 0 then subqueues.clear(priority) end
    if num_seen < subqueues.PAGE or #claim.ids + claim.discards == num_looked_at then break end
  end
  if #claim.ids > at_start then call('HSET', keys.queue, 'served:' .. priority, now_text) end
end

return {open_subqueues = open_subqueues, serve = serve}
