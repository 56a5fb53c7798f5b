-- A job's rows, and how long it is kept.
local keys = require('keys')

-- Returns a value for `parse` for each of some rows, or false where the job has no such row.
local function load(job, numbers)
  return #numbers > 0 and call('HMGET', keys.rows(job), unpack(numbers)) or {}
end

-- Returns a row's status, digest, priority and entry.
local function parse(value)
  if value then return string.match(value, '^(%S+) (%S+) (%S+) (%S+)$') end
end

local function store(batch, job, row, status, digest, priority, entry)
  batch:add('HSET', keys.rows(job), row, status .. ' ' .. digest .. ' ' .. priority .. ' ' .. entry)
end

-- Returns the row's entry.
local function enqueue(batch, job, row, digest, priority, payload, meta)
  local entry
  if meta == '' then
    entry = call('XADD', keys.requests(priority), '*', 'job', job, 'row', row, 'payload', payload)
  else
    entry = call('XADD', keys.requests(priority), '*', 'job', job, 'row', row, 'payload', payload, 'meta', meta)
  end
  store(batch, job, row, 'pending', digest, priority, entry)
  return entry
end

-- A job expires only while it has no pending row. Its abort lasts while more rows may come.
local function update_job_expiry(job)
  local pending, retention, total = unpack(call('HMGET', keys.job(job), 'pending', 'retention', 'total'))
  local expiry = tonumber(pending) == 0 and now + retention
  if expiry and total then call('DEL', keys.abort(job)) end
  if expiry then
    require('subqueues').drop_for_job(job)
    call('HDEL', keys.job(job), 'grows', 'held')
  end
  for _, key in ipairs({keys.job(job), keys.rows(job), keys.results(job), keys.abort(job)}) do
    if expiry then call('PEXPIREAT', key, expiry) else call('PERSIST', key) end
  end
  call('ZREMRANGEBYSCORE', keys.jobs, 0, now)
  call('ZADD', keys.jobs, expiry or '+inf', job)
  local latest = tonumber(call('ZRANGE', keys.jobs, -1, -1, 'WITHSCORES')[2])
  if latest and latest < math.huge then
    call('PEXPIREAT', keys.jobs, latest)
  else
    call('PERSIST', keys.jobs)
  end
end

return {load = load, parse = parse, store = store, enqueue = enqueue, update_job_expiry = update_job_expiry}
