#!lua
-- Take many submissions, and accept all the requests of each or none. A request that is already here
-- is left as it is. Returns 'ok' if any was accepted or else 'refused', and for each submission
-- {'ok'}, {'conflict', id}, {'taken', id} if a job has it, {'full', waiting, capacity},
-- {'memory', used, limit} or {'error', message}.
local keys = require('keys')

local OK = {'ok'}
local capacity, retention = take_number(), take()

-- Returns the refusal for a request whose id is in use, unless it is the same request.
local function check_reuse(priority, request)
  local state = require('requests').load(request.id)
  if not state then return {'taken', request.id} end
  local digest = request.digest
  if not state.unset_names and request.older_payload ~= '' then
    digest = redis.sha1hex(priority .. request.older_payload)
  end
  if state.digest ~= digest or (state.unset_names or request.unset_names) ~= request.unset_names then
    return {'conflict', request.id}
  end
end

local counts = {}
local function count_of(priority)
  if not counts[priority] then
    local field = 'waiting:' .. priority
    if call('XLEN', keys.requests(priority)) == 0 then call('HDEL', keys.queue, field) end
    counts[priority] = {field = field, before = tonumber(call('HGET', keys.queue, field) or 0), added = 0}
  end
  return counts[priority]
end

local memory
local function check_memory()
  -- Short of the limit, so that running work can finish and a bare SET can still abort.
  memory = memory or {'memory', require('memory').pressure(0.85)}
  return memory[2] and memory
end

local function add(priority, deadline, request)
  local optional = {}
  put(optional, 'deadline', deadline)
  put(optional, 'unset', request.unset ~= '' and request.unset)
  local entry = call('XADD', keys.requests(priority), '*', 'id', request.id, 'payload', request.payload,
    unpack(optional))
  optional = {}
  put(optional, 'deadline', deadline)
  put(optional, 'unset_names', request.unset_names ~= '' and request.unset_names)
  -- Its producer announces its abort, so its worker need not poll for one.
  call('HSET', request.key, 'digest', request.digest, 'priority', priority, 'entry', entry,
    'retention', retention, 'waiting', '1', 'announces', '1', unpack(optional))
end

local function accept(priority, room_needed, deadline, requests)
  local fresh = {}
  for _, request in ipairs(requests) do
    if call('EXISTS', request.key, keys.job(request.id)) == 0 then
      fresh[#fresh + 1] = request
    else
      local refusal = check_reuse(priority, request)
      if refusal then return refusal end
    end
  end
  if #fresh == 0 then return OK end
  local count = count_of(priority)
  local waiting = count.before + count.added
  if waiting + room_needed > capacity then return {'full', waiting, capacity} end
  if check_memory() then return memory end
  for _, request in ipairs(fresh) do
    add(priority, deadline, request)
    count.added = count.added + 1
  end
  return OK
end

local status, outcomes = 'refused', {}
while has_more() do
  local priority, room_needed, expires_in, requests = take(), take_number(), take_number(), {}
  for i = 1, take_number() do
    local id, payload, unset, unset_names, older_payload = take(), take(), take(), take(), take()
    requests[i] = {id = id, key = keys.state(id), payload = payload, digest = redis.sha1hex(priority .. payload),
      unset = unset, unset_names = unset_names, older_payload = older_payload}
  end
  local deadline = expires_in and string.format('%d', now + expires_in)
  local has_run, outcome = pcall(accept, priority, room_needed, deadline, requests)
  outcomes[#outcomes + 1] = has_run and outcome or {'error', type(outcome) == 'table' and outcome.err or outcome}
  if outcome == OK then status = 'ok' end
end
for priority, count in pairs(counts) do
  if count.added > 0 then
    record_layout()
    call('HINCRBY', keys.queue, count.field, string.format('%d', count.added))
    require('fleet').announce_work(priority)
  end
end
return {status, outcomes}
