-- A job's fields, without what its rows share, which can be large. Nothing if there is no such job.
local function job_status(job)
  local names, flat = {'created', 'total', 'pending', 'completed', 'failed', 'aborted', 'last', 'unsent', 'held'}, {}
  local values = call('HMGET', job_key(job), unpack(names))
  if not values[1] then return false end
  for i, name in ipairs(names) do put(flat, name, values[i]) end
  put(flat, 'ttl', call('PTTL', job_key(job)))
  put(flat, 'workers', live_workers())
  put(flat, 'has_producer', tonumber(call('ZSCORE', runs_key, job) or 0) > now and 1)
  return flat
end
