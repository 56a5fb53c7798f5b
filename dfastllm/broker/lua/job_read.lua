#!lua flags=no-writes
-- Return a job's status and info, and the results of up to `count` rows from `first` on. An
-- unfinished row stands as an empty list. A duplicate has its original's, with its own `meta`.
local jobs, keys, rows = require('jobs'), require('keys'), require('rows')

local job, first, count, max_bytes = take(), take_number(), take_number(), take_number()

local function result_of(value)
  local status, _, _, entry = rows.parse(value)
  local found = status and status ~= 'pending' and call('XRANGE', keys.results(job), entry, entry)[1]
  if not found or status ~= 'duplicate' then return found and found[2] or {} end
  local own = as_table(found[2])
  local result = result_of(call('HGET', keys.rows(job), own.original))
  put(result, 'meta', #result > 0 and own.meta)
  put(result, 'original', #result > 0 and own.original)
  return result
end

local numbers, results = {}, {}
for i = 1, count do numbers[i] = string.format('%d', first + i - 1) end
for _, value in ipairs(rows.load(job, numbers)) do
  results[#results + 1] = result_of(value)
  for _, value in ipairs(results[#results]) do max_bytes = max_bytes - #value end
  if max_bytes < 0 then break end
end
return {jobs.status(job), call('HGET', keys.job(job), 'info'), results}
