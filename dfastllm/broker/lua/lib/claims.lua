-- Choosing what the calling worker gets: from a starved priority first, then by priority; and
-- within one, what was handed back or lost, and then from each sub-queue in turn.
local fleet, keys, requests = require('fleet'), require('keys'), require('requests')
local subqueues = require('subqueues')

-- So that no call blocks for long.
local MAX_DISCARDS, MAX_BYTES, MAX_TURN = 200, 8 * 1024 * 1024, 1000
-- A worker stops sorting out a job's rows while this many wait for another.
local MAX_DEFERRED = 1000

local function new_claim(worker, headroom, token, num_held, displacing)
  return {
    worker = worker, kind = fleet.parse_kind(worker.kind), headroom = headroom, token = token,
    is_idle = num_held == 0, displacing = displacing,
    requests = {}, ids = {}, bytes = 0,  -- what it has got so far
    discards = 0,  -- the ids that it has looked at in vain
    leases = require('batch').new(), jobs = {},
    has_last_attempt = false,  -- which must be all that it gets
    isolating = false,  -- the priority of a last attempt for which the worker is draining
    is_behind = false,  -- another call would find more
  }
end

local function is_spent(claim) return claim.discards >= MAX_DISCARDS or claim.bytes >= MAX_BYTES end

local function wants(claim, up_to)
  return #claim.ids < up_to and not (claim.has_last_attempt or claim.isolating or is_spent(claim))
end

local function is_held_back(claim, job)
  local metadata = require('grants').job_metadata(claim, job)
  local is_held = metadata.grows and not require('aborts').is_set(job) and claim.headroom:holds_back(job)
  if is_held and not metadata.held then call('HSET', keys.job(job), 'held', '1') end
  if metadata.held and not is_held then call('HDEL', keys.job(job), 'held') end
  metadata.held = is_held
  return is_held
end

-- If no worker is idle for a last attempt, just one takes nothing more until it is.
local function drain_for_isolation(worker)
  if (call('GET', keys.isolating) or worker.id) ~= worker.id then return false end
  return call('SET', keys.isolating, worker.id, 'PXAT', worker.lease_end)
end

-- The sub-queues from which this worker may take, or whose requests no live worker can take.
local function open_subqueues(claim, priority)
  local names, open, is_crowded = subqueues.first_page(priority), {}, {}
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

local function head_of(queue) return call('LINDEX', queue.key, '0') end

-- Take up to `count` entries from a sub-queue. Returns whether it has more for this worker.
local function take_turn(claim, priority, queue, count, up_to, starved)
  local grants = require('grants')
  if queue.alone and queue.is_mine and not grants.can_run_alone(claim) and head_of(queue) then
    claim.isolating = not claim.displacing and drain_for_isolation(claim.worker) and tonumber(priority)
    return false
  end
  local entries = call('LPOP', queue.key, string.format('%d', math.min(count, MAX_TURN))) or {}
  local states, is_stale = grants.first_states(priority, queue.job, entries, MAX_BYTES - claim.bytes), false
  for i = 1, #entries do
    if i > #states or not wants(claim, up_to) then
      for j = #entries, i, -1 do call('LPUSH', queue.key, entries[j]) end
      break
    end
    local before = #claim.ids
    is_stale = not states[i]
    if states[i] then grants.take_waiting(claim, states[i], starved) end
    if #claim.ids == before then claim.discards = claim.discards + 1 end
  end
  claim.leases:run()
  local is_over = is_stale and queue.job ~= '' and tonumber(call('HGET', keys.job(queue.job), 'pending') or 0) == 0
  -- If the priority's last entry has just ended, ids that were pushed back have no turn any more.
  if is_over or call('EXISTS', queue.key) == 0 or call('XLEN', keys.requests(priority)) == 0 then
    subqueues.drop(priority, queue.name)
    return false
  end
  return true
end

local function serve_round_robin(claim, priority, open, has_rivals, up_to, starved)
  while #open > 0 and wants(claim, up_to) do
    local next_round = {}
    for i, queue in ipairs(open) do
      local share = math.ceil((up_to - #claim.ids) / (#open - i + 1))
      if wants(claim, up_to) and take_turn(claim, priority, queue, share, up_to, starved) then
        next_round[#next_round + 1] = queue
        if has_rivals and not queue.alone then subqueues.send_to_back(priority, queue.name) end
      end
    end
    open = next_round
  end
end

local function serve(claim, priority, up_to, starved)
  local at_start = #claim.ids
  while wants(claim, up_to) do
    local before, lapsed = #claim.ids, requests.next_lapsed(priority)
    if not lapsed then break end
    require('grants').take_lapsed(claim, priority, lapsed, starved)
    claim.leases:run()
    if #claim.ids == before then claim.discards = claim.discards + 1 end
  end
  if wants(claim, up_to) then
    local open, num_seen = open_subqueues(claim, priority)
    serve_round_robin(claim, priority, open, num_seen > 1, up_to, starved)
    if num_seen == subqueues.PAGE and #claim.ids > at_start and wants(claim, up_to) then claim.is_behind = true end
    -- Entries that are in no sub-queue and have no lease, as after a key was deleted by hand.
    if num_seen == 0 and call('EXISTS', keys.leases(priority)) == 0 then subqueues.clear(priority) end
  end
  if #claim.ids > at_start then call('HSET', keys.queue, 'served:' .. priority, now_text) end
end

local function unserved_since(claim, priority)
  local served = tonumber(call('HGET', keys.queue, 'served:' .. priority) or 0)
  if served >= now - claim.worker.starvation_ms or requests.next_lapsed(priority) then return served end
  local oldest = now
  for _, queue in ipairs((open_subqueues(claim, priority))) do
    local head = head_of(queue)
    oldest = head and math.min(oldest, requests.entry_time(head)) or oldest
  end
  return math.max(served, oldest)
end

local function serve_starved(claim, busy)
  local starved = {}
  for i = 2, #busy do
    local since = unserved_since(claim, busy[i])
    if since < now - claim.worker.starvation_ms then starved[#starved + 1] = {busy[i], since} end
  end
  table.sort(starved, function(a, b) return a[2] < b[2] end)
  for _, each in ipairs(starved) do serve(claim, each[1], 1, true) end
end

-- The priorities that have entries, which are put in sub-queues on the way.
local function busy_priorities(claim)
  local busy, lengths, leftovers = {}, {}, {}
  for number = claim.kind.first, claim.kind.last do
    local priority = string.char(48 + number)
    lengths[priority] = call('XLEN', keys.requests(priority))
    if lengths[priority] == 0 then put(leftovers, keys.leases(priority), keys.round_robin(priority)) end
  end
  local has_leftovers = #leftovers > 0 and call('EXISTS', unpack(leftovers)) > 0
  for number = claim.kind.first, claim.kind.last do
    local priority = string.char(48 + number)
    if lengths[priority] > 0 then
      busy[#busy + 1], claim.is_behind = priority, subqueues.index_entries(priority) or claim.is_behind
    elseif has_leftovers then
      subqueues.clear(priority)
      if requests.next_lapsed(priority) then busy[#busy + 1] = priority end
    end
  end
  return busy
end

local function register_as_idle(claim, empty_below_priority, load)
  local key, score = keys.ready(claim.kind.name), 10 - empty_below_priority + math.floor(load * 15) / 16
  if empty_below_priority <= claim.kind.first then
    call('ZREM', key, claim.worker.id)
  elseif call('ZADD', key, tostring(score), claim.worker.id) == 1 then
    require('caller').keep_for_a_lease(claim.worker, key)
  end
end

local function wake_others(priorities)
  for _, priority in ipairs(priorities) do
    local running = call('ZCOUNT', keys.leases(priority), '(' .. now_text, '+inf')
    -- Two, so that a large job reaches a whole fleet in a few rounds.
    for _ = 1, math.min(2, call('XLEN', keys.requests(priority)) - running) do
      if not fleet.wake_worker(priority) then break end
    end
  end
end

local function repeat_last_claim(claim)
  for id in string.gmatch(claim.worker.last_ids, '%S+') do
    local state = requests.load(id)
    if state and state.token == claim.token and requests.fields(state) then
      require('grants').hand_over(claim, state)
    end
  end
  return claim.requests
end

-- Returns the requests, whether to call again at once, and the priority below which there is
-- nothing left for this worker. Repeated with the same token, it returns the same requests.
local function claim_requests(worker, headroom, token, limit, num_held, displacing)
  local claim = new_claim(worker, headroom, token, num_held, displacing)
  if token == worker.last_token then return repeat_last_claim(claim), true, 0 end

  local busy, left, empty_below_priority = busy_priorities(claim), {}, limit == 0 and 0 or displacing or 10
  if empty_below_priority == 10 then serve_starved(claim, busy) end
  for _, priority in ipairs(busy) do
    local number = tonumber(priority)
    if number < empty_below_priority then
      serve(claim, priority, limit, false)
      if not wants(claim, limit) then empty_below_priority = number end
    end
    if number >= empty_below_priority then left[#left + 1] = priority end
  end
  if #claim.ids > 0 then call('HSET', keys.worker(worker.id), 'token', token, 'ids', table.concat(claim.ids, ' ')) end

  if claim.has_last_attempt then empty_below_priority = 0 end
  register_as_idle(claim, empty_below_priority, limit > 0 and (num_held + #claim.ids) / (num_held + limit) or 1)
  wake_others(left)
  -- A worker that drains for isolation asks again whenever a request of its own ends.
  return claim.requests, claim.is_behind or is_spent(claim), claim.isolating and 10 or empty_below_priority
end

return {claim = claim_requests}
