#!lua flags=allow-oom
-- For a reader that stores results itself: forget the rows that it lists, and return the number
-- of pending rows, the number of live workers, and whether the job is held back.
local keys, roster, rows = require('keys'), require('roster'), require('rows')
local runs = require('runs')

local job, unsent = take(), take_number()

if unsent and call('EXISTS', keys.job(job)) == 1 then runs.note_unsent(job, unsent) end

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
return {tonumber(pending or 0), roster.count(), held and 1 or 0}
