-- Choosing what the calling worker gets: from a starved priority first, and then by priority.
local fleet, keys = require('fleet'), require('keys')

local MAX_DISCARDS, MAX_BYTES = 200, 8 * 1024 * 1024  -- so that no call blocks for long

local function bytes_left(claim) return MAX_BYTES - claim.bytes end
local function is_spent(claim) return claim.discards >= MAX_DISCARDS or claim.bytes >= MAX_BYTES end

local function wants(claim, up_to)
  return #claim.ids < up_to and not (claim.has_last_attempt or claim.isolating or is_spent(claim))
end

local function new_claim(worker, headroom, token, num_held)
  return {
    worker = worker, kind = fleet.parse_kind(worker.kind), headroom = headroom, token = token,
    is_idle = num_held == 0,
    requests = {}, ids = {}, bytes = 0,  -- what it has got so far
    discards = 0,  -- the ids and sub-queues that it has looked at in vain
    leases = require('batch').new(),
    jobs = {},  -- their metadata, as far as it has been read
    started = {},  -- by priority, how many single requests no longer count against max_pending
    has_last_attempt = false,  -- which must be all that it gets
    isolating = false,  -- the priority of a last attempt for which the worker is draining
    must_preempt = false,  -- and whether it must hand back what is less urgent than that
    bytes_left = bytes_left, is_spent = is_spent, wants = wants,
  }
end

local function unserved_since(claim, priority)
  local served = tonumber(call('HGET', keys.queue, 'served:' .. priority) or 0)
  if served >= now - claim.worker.starvation_ms or require('requests').next_lapsed(priority) then return served end
  local oldest = now
  for _, queue in ipairs((require('round_robin').open_subqueues(claim, priority))) do
    local head = call('LINDEX', queue.key, '0')
    oldest = head and math.min(oldest, require('requests').entry_time(head)) or oldest
  end
  return math.max(served, oldest)
end

-- A priority that has had no turn for too long gets one place, ahead of the more urgent ones. That
-- is never `held_priority`, to which its worker gives turns itself.
local function serve_starved(claim, busy, held_priority)
  local starved, up_to = {}, #claim.ids + 1
  for i = 2, #busy do
    local since = tonumber(busy[i]) == held_priority and now or unserved_since(claim, busy[i])
    if since < now - claim.worker.starvation_ms then starved[#starved + 1] = {busy[i], since} end
  end
  table.sort(starved, function(a, b) return a[2] < b[2] end)
  for _, each in ipairs(starved) do require('round_robin').serve(claim, each[1], up_to, true) end
end

-- For a worker that holds one request and has claimed more urgent ones. If that is a last attempt,
-- the worker now hands it back, and a crash before it has done so is not that request's fault.
local function end_isolation(worker)
  local key = keys.state(worker.last_ids)
  local token, alone = unpack(call('HMGET', key, 'token', 'alone'))
  if token == worker.last_token and alone == '1' then call('HSET', key, 'alone', '0') end
end

local function register_as_idle(claim, empty_below_priority, load)
  local key = keys.ready(claim.kind.name)
  if empty_below_priority <= claim.kind.first then return call('ZREM', key, claim.worker.id) end
  local score = string.format('%d.%02d', 10 - empty_below_priority, math.floor(load * 15) * 6)
  if call('ZADD', key, score, claim.worker.id) == 1 then require('caller').keep_for_a_lease(claim.worker, key) end
end

local function wake_others(priority)
  if not fleet.idlest_worker(tonumber(priority), 0, '') then return end
  local running = call('ZCOUNT', keys.leases(priority), '(' .. now_text, '+inf')
  -- Two, so that a large job reaches a whole fleet in a few rounds.
  for _ = 1, math.min(2, call('XLEN', keys.requests(priority)) - running) do fleet.wake_worker(priority) end
end

local function repeat_last_claim(claim)
  local requests = require('requests')
  for id in string.gmatch(claim.worker.last_ids, '%S+') do
    local state = requests.load(id)
    if state and state.token == claim.token and requests.fields(state) then
      require('grants').hand_over(claim, state)
    end
  end
  return claim.requests
end

-- Returns the requests, whether to call again at once, the priority below which there is nothing
-- left for this worker, and any for which it must hand back less urgent requests. Repeated with the
-- same token, it returns the same requests.
local function claim_requests(worker, headroom, token, limit, num_held, displacing)
  local claim = new_claim(worker, headroom, token, num_held)
  if token == worker.last_token then return repeat_last_claim(claim), true, 0, false end

  local busy, is_behind = require('subqueues').index_all(claim.kind.first, claim.kind.last)
  local empty_below_priority = limit == 0 and 0 or displacing or 10
  if empty_below_priority == 10 and #busy > 1 then serve_starved(claim, busy) end
  for _, priority in ipairs(busy) do
    if tonumber(priority) >= empty_below_priority then break end
    require('round_robin').serve(claim, priority, limit, false)
    if not wants(claim, limit) then empty_below_priority = tonumber(priority) end
  end
  -- A worker with less urgent work in its line fills every place that frees up with such a claim.
  if displacing and #claim.ids > 0 and #busy > 1 then serve_starved(claim, busy, displacing) end
  for priority, count in pairs(claim.started) do
    call('HINCRBY', keys.queue, 'waiting:' .. priority, string.format('%d', -count))
  end
  if #claim.ids > 0 then
    if displacing and num_held == 1 and worker.last_ids then end_isolation(worker) end
    call('HSET', keys.worker(worker.id), 'token', token, 'ids', table.concat(claim.ids, ' '))
  end

  local first_left = empty_below_priority
  if claim.has_last_attempt then empty_below_priority = 0 end
  local load = limit > #claim.ids and (num_held + #claim.ids) / (num_held + limit) or 1
  register_as_idle(claim, empty_below_priority, load)
  for _, priority in ipairs(busy) do
    if tonumber(priority) >= first_left then wake_others(priority) end
  end
  -- A worker that drains for isolation asks again whenever a request of its own ends.
  return claim.requests, is_behind or is_spent(claim), claim.isolating and 10 or empty_below_priority,
    claim.must_preempt and claim.isolating
end

return {claim = claim_requests}
