#!lua
-- Create a job if need be, and add rows. A row that is already here is left as it is. A row with
-- a `rejection` fails at once. `total`, if given, ends the upload: all of that many must be here.
-- Returns {'ok'}, {'conflict', row} with 0 for the job itself, {'taken'} if a request has its id,
-- {'lost', missing rows} or {'memory', used, limit}.
--include fleet
--include rows
--include runs
local job, shared, info, retention = take(), take(), take(), take()
local memory_share, total, unsent = take_number(), take_number(), take_number()
local rows = cmsgpack.unpack(take())

local old_shared, old_info, old_total = unpack(call('HMGET', job_key(job), 'shared', 'info', 'total'))
old_total = old_total and tonumber(old_total)
if old_shared and (old_shared ~= shared or old_info ~= info) then return {'conflict', 0} end
if not old_shared and call('EXISTS', state_key(job)) == 1 then return {'taken'} end
if total and old_total and total ~= old_total then return {'conflict', 0} end

local fresh, last = {}, tonumber(call('HGET', job_key(job), 'last') or 0)
for _, fields in ipairs(rows) do
  local number, priority, payload, meta, rejection = unpack(fields)
  local row = {number = string.format('%d', number), priority = string.format('%d', priority),
    payload = payload, meta = meta, rejection = rejection}
  row.digest = string.sub(redis.sha1hex(row.priority .. row.payload .. row.meta), 1, 8)
  local status, digest = load_row(job, row.number)
  if (status and digest ~= row.digest) or (old_total and number > old_total) then
    return {'conflict', number}
  end
  if not status then fresh[#fresh + 1] = row end
  last = math.max(last, number)
end
if total then
  local missing = total - call('HLEN', rows_key(job)) - #fresh
  if last > total then return {'conflict', 0} end
  if missing > 0 then return {'lost', missing} end
end
local used, limit = memory_use()
-- Each waiting row may have yet to get its place in a lane.
local lane_bytes = 20 * tonumber(call('HGET', job_key(job), 'pending') or 0)
if #fresh > 0 and used and limit > 0 and used + lane_bytes >= memory_share * limit then return {'memory', used, limit} end

if not old_shared then
  call('HSET', job_key(job), 'shared', shared, 'info', info, 'retention', retention, 'created', now,
    'announces', 1)
end
if total then call('HSET', job_key(job), 'total', total) end
local batch, num_rejected = new_batch(), 0
for _, row in ipairs(fresh) do
  if row.rejection == '' then
    enqueue_row(batch, job, row.number, row.digest, row.priority, row.payload, row.meta)
    announce_work(row.priority)
  else
    local result = call('XADD', results_key(job), '*', 'type', 'failed', 'row', row.number,
      'error', 'ValidationError', 'message', row.rejection, 'meta', row.meta)
    store_row(batch, job, row.number, 'failed', row.digest, row.priority, result)
    num_rejected = num_rejected + 1
  end
end
batch.run()
call('HINCRBY', job_key(job), 'pending', #fresh - num_rejected)
call('HINCRBY', job_key(job), 'failed', num_rejected)
call('HSET', job_key(job), 'last', last)
if #rows > 0 then call('HSET', job_key(job), 'priority', rows[#rows][2]) end
if unsent then note_unsent(job, unsent) end
update_job_expiry(job)
notify(results_key(job))
return {'ok'}
