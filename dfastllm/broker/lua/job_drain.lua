#!lua flags=allow-oom
-- For a reader that stores results itself: forget the rows that it lists, and return the number
-- of pending rows, the number of live workers, and whether the job is held back.
local fleet, jobs, keys, rows = require('fleet'), require('jobs'), require('keys'), require('rows')

local job, unsent = take(), take_number()

if unsent and call('EXISTS', keys.job(job)) == 1 then jobs.note_unsent(job, unsent) end

local batch, stored, results_at = require('batch').new(), cmsgpack.unpack(take()), keys.results(job)
for i, value in ipairs(rows.load(job, stored)) do
  local status, _, _, entry = rows.parse(value)
  if status and status ~= 'pending' then
    batch:add('XDEL', results_at, entry)
    batch:add('HDEL', keys.rows(job), stored[i])
  end
end
batch:run()

local pending, held = unpack(call('HMGET', keys.job(job), 'pending', 'held'))
return {tonumber(pending or 0), fleet.count(), held and 1 or 0}
