-- Rows that share the result of an earlier row of their job, their original, and are never queued.
--
-- A duplicate's result is a failure that names its original, so a reader that knows of none says
-- so. Workers know of none either, so their counts by state are brought up to date by job_count.
local keys, rows = require('keys'), require('rows')

-- Count a row's duplicates, and some new ones, under its state now. Returns how many it has.
local function recount(job, row, num_added)
  local field = 'duplicates_of:' .. row
  local count, counted_as = string.match(call('HGET', keys.job(job), field) or '0 pending', '(%d+) (%a+)')
  local total = count + num_added
  if total == 0 then return 0 end
  local status = rows.parse(call('HGET', keys.rows(job), row))
  call('HINCRBY', keys.job(job), 'duplicates_' .. counted_as, 0 - count)
  call('HINCRBY', keys.job(job), 'duplicates_' .. status, total)
  call('HSET', keys.job(job), field, total .. ' ' .. status)
  return total
end

return {recount = recount}
