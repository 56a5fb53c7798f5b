#!lua
-- Create a job if need be, and add rows. A row that is already here is left as it is. A row with
-- a `rejection` fails at once, and one with an `original` shares that row's result. `total`, if
-- given, ends the upload: all of that many must be here.
-- Returns {'ok'}, {'conflict', row} with 0 for the job itself, {'taken'} if a request has its id,
-- {'lost', missing rows} or {'memory', used, limit}.
local channels, fleet, keys = require('channels'), require('fleet'), require('keys')
local jobs, memory, rows, subqueues = require('jobs'), require('memory'), require('rows'), require('subqueues')

local job, shared, info, unset, retention = take(), take(), take(), take(), take()
local memory_share, total, unsent = take_number(), take_number(), take_number()
local given = cmsgpack.unpack(take())

local old_shared, old_info, old_total, last, pending =
  unpack(call('HMGET', keys.job(job), 'shared', 'info', 'total', 'last', 'pending'))
old_total, last = old_total and tonumber(old_total), tonumber(last or 0)
if old_shared and (old_shared ~= shared or old_info ~= info) then return {'conflict', 0} end
if not old_shared and call('EXISTS', keys.state(job)) == 1 then return {'taken'} end
if total and old_total and total ~= old_total then return {'conflict', 0} end

local fresh, numbers = {}, {}
for i, fields in ipairs(given) do numbers[i] = string.format('%d', fields[1]) end
for i, value in ipairs(rows.load(job, numbers)) do
  local number, priority, payload, meta, rejection, original = unpack(given[i])
  priority = string.char(48 + priority)
  local digest = string.sub(redis.sha1hex(priority .. payload .. meta), 1, 8)
  local status, old_digest = rows.parse(value)
  if (status and old_digest ~= digest) or (old_total and number > old_total) then
    return {'conflict', number}
  end
  original = original and original > 0 and string.format('%d', original)
  if not status then fresh[#fresh + 1] = {numbers[i], digest, priority, payload, meta, rejection, original} end
  if number > last then last = number end
end
if total then
  local missing = total - call('HLEN', keys.rows(job)) - #fresh
  if last > total then return {'conflict', 0} end
  if missing > 0 then return {'lost', missing} end
end
local used, limit = memory.usage()
-- Each waiting row may have yet to get its place in a sub-queue.
local index_bytes = 20 * tonumber(pending or 0)
if #fresh > 0 and used and limit > 0 and used + index_bytes >= memory_share * limit then
  return {'memory', used, limit}
end

if not old_shared then
  record_layout()
  call('HSET', keys.job(job), 'shared', shared, 'info', info, 'retention', retention, 'created', now)
  if unset ~= '' then call('HSET', keys.job(job), 'unset', unset) end
end
if total then call('HSET', keys.job(job), 'total', total) end
local batch, num_rejected, entries = require('batch').new(), 0, {}
-- An original may have been lost in a failover, and then its duplicates run by themselves.
local is_original, num_duplicates = {}, {}
for _, row in ipairs(fresh) do
  local number, digest, priority, payload, meta, rejection, original = unpack(row)
  if original and is_original[original] == nil then
    local status = rows.parse(call('HGET', keys.rows(job), original))
    is_original[original] = status ~= nil and status ~= 'duplicate'
  end
  if original and is_original[original] then
    local result = call('XADD', keys.results(job), '*', 'type', 'failed', 'row', number, 'error', 'ValidationError',
      'message', 'upgrade dfastllm to read a duplicate row', 'meta', meta, 'original', original)
    rows.store(batch, job, number, 'duplicate', digest, priority, result)
    num_rejected, num_duplicates[original] = num_rejected + 1, (num_duplicates[original] or 0) + 1
  elseif rejection == '' then
    is_original[number] = true
    if entries[priority] == nil then entries[priority] = subqueues.is_indexed(priority) and {} end
    local entry = rows.enqueue(batch, job, number, digest, priority, payload, meta)
    if entries[priority] then table.insert(entries[priority], entry) end
  else
    local result = call('XADD', keys.results(job), '*', 'type', 'failed', 'row', number,
      'error', 'ValidationError', 'message', rejection, 'meta', meta)
    rows.store(batch, job, number, 'failed', digest, priority, result)
    num_rejected = num_rejected + 1
  end
end
batch:run()
for original, count in pairs(num_duplicates) do rows.count_duplicates(job, original, count) end
for priority, added in pairs(entries) do
  -- This spares a worker reading them all back, only to learn their job.
  if added then
    subqueues.join(priority, job, added)
    call('HSET', keys.queue, 'indexed:' .. priority, added[#added])
  end
  fleet.announce_work(priority)
end
call('HINCRBY', keys.job(job), 'pending', #fresh - num_rejected)
call('HINCRBY', keys.job(job), 'failed', num_rejected)
call('HSET', keys.job(job), 'last', last)
if #given > 0 then call('HSET', keys.job(job), 'priority', given[#given][2]) end
if unsent then jobs.note_unsent(job, unsent) end
-- With rows pending before and after, the job's keys have no expiry and need none.
if tonumber(pending or 0) == 0 then jobs.update_expiry(job) end
channels.notify(keys.results(job))
return {'ok'}
