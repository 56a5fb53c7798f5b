#!lua flags=allow-oom
-- Abort, retry or delete a job's rows from `first` to `last`, for a few milliseconds, so that no
-- call blocks Redis. Returns {next row, rows changed}; the next row is 0 when all are done.
-- Returns nothing if there is no such job.
local action, job, first, last = take(), take(), take_number(), take_number()
local MAX_MS = 5

local job_last = call('HGET', job_key(job), 'last')
if not job_last then return false end
last = math.min(last or math.huge, tonumber(job_last))

local function pending_state(row, priority, entry)
  local id = job .. ':' .. row
  return load_state(id) or {id = id, job = job, row = row, priority = priority, entry = entry}
end

local actions = {}

function actions.abort(row, status, _, priority, entry)
  return status == 'pending' and settle_unheld(pending_state(row, priority, entry))
end

function actions.delete(row, status, _, priority, entry)
  if status ~= 'pending' then return false end
  local state = pending_state(row, priority, entry)
  conclude(state, 'aborted', {})  -- even if it is running: its worker finds the token gone
  return true
end

function actions.retry(row, status, digest, priority, entry)
  if status ~= 'failed' and status ~= 'aborted' then return false end
  local result = as_table(call('XRANGE', results_key(job), entry, entry)[1][2])
  if not result.request then return false end  -- it never was a valid request
  enqueue_row(job, row, digest, priority, result.request, result.meta or '')
  call('HINCRBY', job_key(job), status, -1)
  call('HINCRBY', job_key(job), 'pending', 1)
  call('XDEL', results_key(job), entry)
  return true
end

local function elapsed_ms()
  local time = call('TIME')
  return time[1] * 1000 + time[2] / 1000 - now
end

if action == 'retry' then call('DEL', abort_key(job)) else call('SET', abort_key(job), 1) end
local row, changed = first, 0
while row <= last and (row == first or row % 16 ~= 0 or elapsed_ms() < MAX_MS) do
  local status, digest, priority, entry = load_row(job, row)
  if status and actions[action](row, status, digest, priority, entry) then changed = changed + 1 end
  row = row + 1
end

if action == 'delete' and row > last then
  call('UNLINK', job_key(job), rows_key(job), results_key(job), abort_key(job))
  call('ZREM', jobs_key, job)
  ring(results_key(job))
else
  update_job_expiry(job)
end
return {row <= last and row or 0, changed}
