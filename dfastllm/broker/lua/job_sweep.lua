#!lua flags=allow-oom
-- Abort, retry or delete a job's rows, or only row `only`, a few at a time, so that no call
-- blocks Redis. Returns {cursor, rows changed}; the cursor is empty at the start and at the end.
-- Returns nothing if there is no such job.
--include endings
--include fleet
--include runs
local action, job, cursor, only = take(), take(), take(), take_number()
-- Counted, not timed: newer servers stop the clock during a script.
local PAGE, MAX_PAGES, MAX_BYTES = 16, 8, 1024 * 1024

local last = tonumber(call('HGET', job_key(job), 'last'))
if not last then return false end

-- Going by number keeps retried rows in order, and frees the streams' memory on the way. But a
-- drained job holds only a few of its numbers, so there the rows that exist are scanned for.
local is_first_call = cursor == ''
if is_first_call then cursor = 2 * call('HLEN', rows_key(job)) < last and 'scan 0' or 'row 1' end

local function next_page()
  if only then return {only}, '' end
  local rows, way, at = {}, string.match(cursor, '(%a+) (%d+)')
  if way == 'scan' then
    local found = call('HSCAN', rows_key(job), at, 'COUNT', PAGE)
    for i = 1, #found[2], 2 do rows[#rows + 1] = found[2][i] end
    return rows, found[1] == '0' and '' or 'scan ' .. found[1]
  end
  for row = at, math.min(at + PAGE - 1, last) do rows[#rows + 1] = row end
  return rows, at + PAGE > last and '' or 'row ' .. at + PAGE
end

local function pending_state(row, priority, entry)
  local id = job .. ':' .. row
  return load_state(id) or {id = id, job = job, row = row, priority = priority, entry = entry}
end

local actions = {}

function actions.abort(row, status, _, priority, entry)
  if status ~= 'pending' then return false end
  local state = pending_state(row, priority, entry)
  notify_holder(state)
  return settle_unheld(state)
end

function actions.delete(row, status, _, priority, entry)
  if status ~= 'pending' then return false end
  local state = pending_state(row, priority, entry)
  notify_holder(state)
  finish(state, 'aborted', {})  -- even if it is running: its worker finds the token gone
  return true
end

function actions.retry(row, status, digest, priority, entry)
  if status ~= 'failed' and status ~= 'aborted' then return false end
  local result = as_table(call('XRANGE', results_key(job), entry, entry)[1][2])
  if not result.request then return false end  -- it never was a valid request
  local batch = new_batch()
  enqueue_row(batch, job, row, digest, priority, result.request, result.meta or '')
  batch.run()
  announce_work(priority)
  call('HINCRBY', job_key(job), status, -1)
  call('HINCRBY', job_key(job), 'pending', 1)
  call('XDEL', results_key(job), entry)
  return true
end

if action == 'retry' then call('DEL', abort_key(job)) else call('SET', abort_key(job), 1) end
if action ~= 'retry' then note_unsent(job, nil) end
local changed, pages, rows = 0, 0, nil
repeat
  pages = pages + 1
  rows, cursor = next_page()
  for _, row in ipairs(rows) do
    local status, digest, priority, entry = parse_row(call('HGET', rows_key(job), row))
    if status and actions[action](row, status, digest, priority, entry) then changed = changed + 1 end
  end
until cursor == '' or pages == MAX_PAGES or row_bytes_moved >= MAX_BYTES

-- The sweep will be a while in reaching the rows that are running.
if is_first_call and cursor ~= '' and action ~= 'retry' then notify(prefix .. 'abort') end
if action == 'delete' and cursor == '' then
  call('UNLINK', job_key(job), rows_key(job), results_key(job), abort_key(job))
  drop_lanes_of(job)
  call('ZREM', jobs_key, job)
  notify(results_key(job))
else
  update_job_expiry(job)
end
return {cursor, changed}
