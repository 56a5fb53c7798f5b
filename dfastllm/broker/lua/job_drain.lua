#!lua flags=allow-oom
-- For a reader that stores results itself: forget the rows that it lists, and return the number
-- of pending rows, the number of live workers, and whether the job is held back.
--include runs
local job, unsent = take(), take_number()

if unsent and call('EXISTS', job_key(job)) == 1 then note_unsent(job, unsent) end

local batch, stored, results_at = new_batch(), cmsgpack.unpack(take()), results_key(job)
for i, value in ipairs(load_rows(job, stored)) do
  local status, _, _, entry = parse_row(value)
  if status and status ~= 'pending' then
    batch.add('XDEL', results_at, entry)
    batch.add('HDEL', rows_key(job), stored[i])
  end
end
batch.run()

local pending, held = unpack(call('HMGET', job_key(job), 'pending', 'held'))
return {tonumber(pending or 0), live_workers(), held and 1 or 0}
