-- A job's rows.
local keys = require('keys')

-- Returns a value for `parse` for each of some rows, or false where the job has no such row.
local function load(job, numbers)
  return #numbers > 0 and call('HMGET', keys.rows(job), unpack(numbers)) or {}
end

-- Returns a row's status, digest, priority and entry.
local function parse(value)
  if value then return string.match(value, '^(%S+) (%S+) (%S+) (%S+)$') end
end

local function store(batch, job, row, status, digest, priority, entry)
  batch:add('HSET', keys.rows(job), row, status .. ' ' .. digest .. ' ' .. priority .. ' ' .. entry)
end

-- Returns the row's entry.
local function enqueue(batch, job, row, digest, priority, payload, meta)
  local entry
  if meta == '' then
    entry = call('XADD', keys.requests(priority), '*', 'job', job, 'row', row, 'payload', payload)
  else
    entry = call('XADD', keys.requests(priority), '*', 'job', job, 'row', row, 'payload', payload, 'meta', meta)
  end
  store(batch, job, row, 'pending', digest, priority, entry)
  return entry
end

-- A duplicate shares the result of an earlier row of its job, its original, and is never queued. Its
-- own result is a failure that names the original, so a reader that knows of no duplicates says so.
-- Workers know of none either, so their counts by state are brought up to date by job_count.lua.
--
-- Count a row's duplicates, and some new ones, under its state now. Returns how many it has.
local function count_duplicates(job, row, num_added)
  local field = 'duplicates_of:' .. row
  local count, counted_as = string.match(call('HGET', keys.job(job), field) or '0 pending', '(%d+) (%a+)')
  local total = count + num_added
  if total == 0 then return 0 end
  local status = parse(call('HGET', keys.rows(job), row))
  call('HINCRBY', keys.job(job), 'duplicates_' .. counted_as, 0 - count)
  call('HINCRBY', keys.job(job), 'duplicates_' .. status, total)
  call('HSET', keys.job(job), field, total .. ' ' .. status)
  return total
end

return {load = load, parse = parse, store = store, enqueue = enqueue, count_duplicates = count_duplicates}
