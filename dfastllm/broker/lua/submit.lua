#!lua
-- Accept all of a batch or none of it. A request that is already here is left as it is.
-- Returns {'ok'}, {'conflict', id}, {'taken', id} if a job has it, {'full', waiting, capacity}
-- or {'memory', used, limit}.
local fleet, keys, memory = require('fleet'), require('keys'), require('memory')
local requests = require('requests')

local priority, capacity, room_needed = take(), take_number(), take_number()
local retention, expires_in = take(), take_number()

local fresh = {}
while has_more() do
  local id, payload, unset, unset_names, older_payload = take(), take(), take(), take(), take()
  local digest = redis.sha1hex(priority .. payload)
  local state = requests.load(id)
  if not state and call('EXISTS', keys.job(id)) == 1 then
    return {'taken', id}
  elseif not state then
    fresh[#fresh + 1] = {id = id, payload = payload, digest = digest, unset = unset, unset_names = unset_names}
  elseif state.unset_names then
    if state.digest ~= digest or state.unset_names ~= unset_names then return {'conflict', id} end
  elseif state.digest ~= (older_payload ~= '' and redis.sha1hex(priority .. older_payload) or digest) then
    return {'conflict', id}
  end
end
if #fresh == 0 then return {'ok'} end

local counter = 'waiting:' .. priority
if call('XLEN', keys.requests(priority)) == 0 then call('HDEL', keys.queue, counter) end
local waiting = tonumber(call('HGET', keys.queue, counter) or 0)
if waiting + room_needed > capacity then return {'full', waiting, capacity} end
-- Short of the limit, so that running work can finish and a bare SET can still abort.
local used, limit = memory.pressure(0.85)
if used then return {'memory', used, limit} end

local deadline = expires_in and now + expires_in
for _, request in ipairs(fresh) do
  local fields = {'id', request.id, 'payload', request.payload}
  put(fields, 'deadline', deadline)
  put(fields, 'unset', request.unset ~= '' and request.unset)
  local entry = call('XADD', keys.requests(priority), '*', unpack(fields))
  local state = {'digest', request.digest, 'priority', priority, 'entry', entry}
  put(state, 'retention', retention)
  put(state, 'unset_names', request.unset_names ~= '' and request.unset_names)
  put(state, 'waiting', '1')
  put(state, 'announces', '1')  -- its abort, so that its worker need not poll for one
  put(state, 'deadline', deadline)
  call('HSET', keys.state(request.id), unpack(state))
end
record_layout()
call('HINCRBY', keys.queue, counter, #fresh)
fleet.announce_work(priority)
return {'ok'}
