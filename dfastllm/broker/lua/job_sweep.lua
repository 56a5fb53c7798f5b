#!lua flags=allow-oom
-- Abort, retry or delete a job's rows, or only row `only`, a few at a time, so that no call
-- blocks Redis. Returns {cursor, rows changed}; the cursor is empty at the start and at the end.
-- Returns nothing if there is no such job.
local channels, endings, failures = require('channels'), require('endings'), require('failures')
local fleet, keys, requests = require('fleet'), require('keys'), require('requests')
local jobs, rows, subqueues = require('jobs'), require('rows'), require('subqueues')

local action, job, cursor, only = take(), take(), take(), take_number()
-- Counted, not timed: newer servers stop the clock during a script.
local PAGE, MAX_PAGES, MAX_BYTES = 16, 8, 1024 * 1024

local last = tonumber(call('HGET', keys.job(job), 'last'))
if not last then return false end

-- Going by number keeps retried rows in order, and frees the streams' memory on the way. But a
-- drained job holds only a few of its numbers, so there the rows that exist are scanned for.
local is_first_call = cursor == ''
if is_first_call then cursor = 2 * call('HLEN', keys.rows(job)) < last and 'scan 0' or 'row 1' end

local function next_page()
  if only then return {only}, '' end
  local numbers, way, at = {}, string.match(cursor, '(%a+) (%d+)')
  if way == 'scan' then
    local found = call('HSCAN', keys.rows(job), at, 'COUNT', PAGE)
    for i = 1, #found[2], 2 do numbers[#numbers + 1] = found[2][i] end
    return numbers, found[1] == '0' and '' or 'scan ' .. found[1]
  end
  for row = at, math.min(at + PAGE - 1, last) do numbers[#numbers + 1] = row end
  return numbers, at + PAGE > last and '' or 'row ' .. at + PAGE
end

local function pending_state(row, priority, entry)
  local id = job .. ':' .. row
  return requests.load(id) or {id = id, job = job, row = row, priority = priority, entry = entry}
end

-- Each returns false if it leaves the row alone, and otherwise the fields that it has copied.
local actions = {}

function actions.abort(row, status, _, priority, entry)
  if status ~= 'pending' then return false end
  local state = pending_state(row, priority, entry)
  failures.notify_holder(state)
  return failures.settle_unheld(state) and (state.fields or {})
end

function actions.delete(row, status, _, priority, entry)
  if status ~= 'pending' then return false end
  local state = pending_state(row, priority, entry)
  failures.notify_holder(state)
  endings.finish(state, 'aborted', {})  -- even if it is running: its worker finds the token gone
  return state.fields or {}
end

function actions.retry(row, status, digest, priority, entry)
  if status ~= 'failed' and status ~= 'aborted' then return false end
  local result = as_table(call('XRANGE', keys.results(job), entry, entry)[1][2])
  if not result.request then return false end  -- it never was a valid request
  local batch = require('batch').new()
  rows.enqueue(batch, job, row, digest, priority, result.request, result.meta or '')
  batch:run()
  fleet.announce_work(priority)
  call('HINCRBY', keys.job(job), status, -1)
  call('HINCRBY', keys.job(job), 'pending', 1)
  call('XDEL', keys.results(job), entry)
  return result
end

if action == 'retry' then call('DEL', keys.abort(job)) else call('SET', keys.abort(job), 1) end
if action ~= 'retry' then jobs.note_unsent(job, nil) end
local changed, bytes, pages, numbers = 0, 0, 0, nil
repeat
  pages = pages + 1
  numbers, cursor = next_page()
  for _, row in ipairs(numbers) do
    local status, digest, priority, entry = rows.parse(call('HGET', keys.rows(job), row))
    local moved = status and actions[action](row, status, digest, priority, entry)
    if moved then
      changed = changed + 1 + rows.count_duplicates(job, row, 0)
      bytes = bytes + #(moved.payload or moved.request or '') + #(moved.meta or '')
    end
  end
until cursor == '' or pages == MAX_PAGES or bytes >= MAX_BYTES

-- The sweep will be a while in reaching the rows that are running.
if is_first_call and cursor ~= '' and action ~= 'retry' then channels.notify(prefix .. 'abort') end
if action == 'delete' and cursor == '' then
  call('UNLINK', keys.job(job), keys.rows(job), keys.results(job), keys.abort(job))
  subqueues.drop_for_job(job)
  call('ZREM', keys.jobs, job)
  channels.notify(keys.results(job))
else
  jobs.update_expiry(job)
end
return {cursor, changed}
