#!lua flags=no-writes
-- Return a job's status and info, and the results of up to `count` rows from `first` on. An
-- unfinished row stands as an empty list.
--include job_status
local job, first, count, max_bytes = take(), take_number(), take_number(), take_number()

local rows, results = {}, {}
for i = 1, count do rows[i] = string.format('%d', first + i - 1) end
for _, value in ipairs(load_rows(job, rows)) do
  local status, _, _, entry = parse_row(value)
  local found = status and status ~= 'pending' and call('XRANGE', results_key(job), entry, entry)[1]
  results[#results + 1] = found and found[2] or {}
  for _, value in ipairs(results[#results]) do max_bytes = max_bytes - #value end
  if max_bytes < 0 then break end
end
return {job_status(job), call('HGET', job_key(job), 'info'), results}
