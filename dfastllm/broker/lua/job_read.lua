#!lua flags=no-writes
-- Return a job's fields, its time to live, the number of live workers, whether a producer is
-- running it, and the results of up to `count` rows from `first` on.
-- An unfinished row stands as an empty list.
local job, first, count, max_bytes = take(), take_number(), take_number(), take_number()

local results = {}
for row = first, first + count - 1 do
  local status, _, _, entry = load_row(job, row)
  local found = status and status ~= 'pending' and call('XRANGE', results_key(job), entry, entry)[1]
  results[#results + 1] = found and found[2] or {}
  for _, value in ipairs(results[#results]) do max_bytes = max_bytes - #value end
  if max_bytes < 0 then break end
end
local has_producer = tonumber(call('ZSCORE', runs_key, job) or 0) > now and 1 or 0
return {call('HGETALL', job_key(job)), call('PTTL', job_key(job)), live_workers(), has_producer, results}
