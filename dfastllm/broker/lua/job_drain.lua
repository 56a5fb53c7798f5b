#!lua flags=allow-oom
-- For a reader that stores results itself: forget the rows that it lists, and return the number
-- of pending rows, the number of live workers, and the oldest results that remain.
--include runs
local job, count, max_bytes = take(), take_number(), take_number()
local unsent = take_number()

if unsent and call('EXISTS', job_key(job)) == 1 then note_unsent(job, unsent) end

local batch = new_batch()
while has_more() do
  local row = take()
  local status, _, _, entry = load_row(job, row)
  if status and status ~= 'pending' then
    batch.add('XDEL', results_key(job), entry)
    batch.add('HDEL', rows_key(job), row)
  end
end
batch.run()

local results, cursor = {}, '-'
while #results < count and max_bytes > 0 do
  local entries = call('XRANGE', results_key(job), cursor, '+', 'COUNT', 16)
  if #entries == 0 then break end
  for _, entry in ipairs(entries) do
    results[#results + 1], cursor = entry[2], '(' .. entry[1]
    for _, value in ipairs(entry[2]) do max_bytes = max_bytes - #value end
  end
end
return {tonumber(call('HGET', job_key(job), 'pending') or 0), live_workers(), results}
