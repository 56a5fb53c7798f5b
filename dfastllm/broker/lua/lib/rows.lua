-- A job's rows, and how long it is kept.
--include lanes

local row_bytes_moved = 0  -- by this script

local function store_row(batch, job, row, status, digest, priority, entry)
  batch.add('HSET', rows_key(job), row, status .. ' ' .. digest .. ' ' .. priority .. ' ' .. entry)
end

-- Returns the row's entry.
local function enqueue_row(batch, job, row, digest, priority, payload, meta)
  local entry
  if meta == '' then
    entry = call('XADD', requests_key(priority), '*', 'job', job, 'row', row, 'payload', payload)
  else
    entry = call('XADD', requests_key(priority), '*', 'job', job, 'row', row, 'payload', payload, 'meta', meta)
  end
  row_bytes_moved = row_bytes_moved + #payload + #meta
  store_row(batch, job, row, 'pending', digest, priority, entry)
  return entry
end

-- A job expires only while it has no pending row. Its abort lasts while more rows may come.
local function update_job_expiry(job)
  local pending, retention, total = unpack(call('HMGET', job_key(job), 'pending', 'retention', 'total'))
  local expiry = tonumber(pending) == 0 and now + retention
  if expiry and total then call('DEL', abort_key(job)) end
  if expiry then
    drop_lanes_of(job)
    call('HDEL', job_key(job), 'grows', 'held')
  end
  for _, key in ipairs({job_key(job), rows_key(job), results_key(job), abort_key(job)}) do
    if expiry then call('PEXPIREAT', key, expiry) else call('PERSIST', key) end
  end
  call('ZREMRANGEBYSCORE', jobs_key, 0, now)
  call('ZADD', jobs_key, expiry or '+inf', job)
  local latest = tonumber(call('ZRANGE', jobs_key, -1, -1, 'WITHSCORES')[2])
  if latest and latest < math.huge then
    call('PEXPIREAT', jobs_key, latest)
  else
    call('PERSIST', jobs_key)
  end
end
