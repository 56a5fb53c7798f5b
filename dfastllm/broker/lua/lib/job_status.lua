-- A job's fields, without what its rows share, which can be large. Nothing if there is no such job.
local keys, roster = require('keys'), require('roster')

local function read(job)
  local names, flat = {'created', 'total', 'pending', 'completed', 'failed', 'aborted', 'last', 'unsent', 'held',
    'duplicates_pending', 'duplicates_completed', 'duplicates_failed', 'duplicates_aborted'}, {}
  local values = call('HMGET', keys.job(job), unpack(names))
  if not values[1] then return false end
  for i, name in ipairs(names) do put(flat, name, values[i]) end
  put(flat, 'ttl', call('PTTL', keys.job(job)))
  put(flat, 'workers', roster.count())
  put(flat, 'has_producer', tonumber(call('ZSCORE', keys.runs, job) or 0) > now and 1)
  return flat
end

return {read = read}
