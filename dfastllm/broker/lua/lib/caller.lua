-- The worker that is calling: what Redis knows of it, its heartbeat, and what it is told of aborts.
local keys = require('keys')

-- It has a `fingerprint` and a `kind` only while it is registered.
local function load(settings)
  local id, lease_ms, starvation_ms, max_attempts, retention, dead_retention, max_payload = unpack(settings)
  local stored = call('HMGET', keys.worker(id), 'fingerprint', 'kind', 'token', 'ids')
  return {id = id, lease_ms = lease_ms, lease_end = string.format('%d', now + lease_ms),
    starvation_ms = starvation_ms, max_attempts = max_attempts, retention = retention,
    dead_retention = dead_retention, max_payload = max_payload,
    fingerprint = stored[1], kind = stored[2], last_token = stored[3], last_ids = stored[4]}
end

local function keep_for_a_lease(worker, key)
  if call('PTTL', key) < worker.lease_ms then call('PEXPIREAT', key, worker.lease_end) end
end

local aborted = {}

-- Is a request, or its job, aborted? Many rows share the answer. A windowed job whose producer has
-- fallen silent is aborted here, since nobody would read its results.
local function is_aborted(job, id)
  local name = job or id
  if aborted[name] == nil then
    if job and tonumber(call('HGET', keys.job(job), 'abandon_at') or now) < now then
      call('SET', keys.abort(job), 'abandoned', 'NX')
    end
    aborted[name] = call('EXISTS', keys.abort(name)) == 1
  end
  return aborted[name]
end

-- Returns 0 for each {id, token} that is lost, 2 for each that is aborted, and otherwise 1.
local function renew_leases(worker, renewals)
  local batch, found = require('batch').new(), {}
  for i, renewal in ipairs(renewals) do
    local id, token = unpack(renewal)
    local holder, priority, job = unpack(call('HMGET', keys.state(id), 'token', 'priority', 'job'))
    found[i] = holder == token and 1 or 0
    if found[i] == 1 and priority then
      batch:add('ZADD', keys.leases(priority), worker.lease_end, id)
      if is_aborted(job, id) then found[i] = 2 end
    end
  end
  batch:run()
  return found
end

local function remove_expired_workers(kind)
  for _, id in ipairs(call('ZRANGE', keys.workers, '0', now_text, 'BYSCORE')) do
    call('ZREM', keys.workers, id)
    call('ZREM', keys.ready(kind), id)
  end
end

-- Announce the worker for one lease. One queue serves one model: if a live worker has another,
-- this returns that worker's description and changes nothing.
local function register(worker, announcement)
  local fingerprint, info, kind, is_ready, was_registered, runs_last_attempt = unpack(announcement)
  remove_expired_workers(kind)
  if not worker.fingerprint then
    local other = call('ZRANGE', keys.workers, '-1', '-1')[1]
    local theirs = other and call('HMGET', keys.worker(other), 'fingerprint', 'info')
    if theirs and theirs[1] and theirs[1] ~= fingerprint then return theirs[2] end
    -- It is back from an outage that outlasted its lease, which starts a recovery grace period.
    if was_registered then call('HSET', keys.queue, 'regrouping', worker.lease_end) end
    call('ZREMRANGEBYSCORE', keys.kinds, '0', now_text)
  end
  worker.fingerprint, worker.kind = fingerprint, kind
  call('HSET', keys.worker(worker.id), 'fingerprint', fingerprint, 'kind', kind, 'info', info)
  call('PEXPIREAT', keys.worker(worker.id), worker.lease_end)
  call('HSET', keys.queue, 'worker', info)
  record_layout()
  call('ZADD', keys.workers, worker.lease_end, worker.id)
  keep_for_a_lease(worker, keys.workers)
  if is_ready then
    -- For two leases, so that an outage either leaves the kind live or starts a grace period.
    local kind_ms = 2 * worker.lease_ms
    call('ZADD', keys.kinds, 'GT', now + kind_ms, kind)
    if call('PTTL', keys.kinds) < kind_ms then call('PEXPIRE', keys.kinds, kind_ms) end
    keep_for_a_lease(worker, keys.ready(kind))
  else
    call('ZREM', keys.ready(kind), worker.id)
  end
  if runs_last_attempt and call('GET', keys.isolating) == worker.id then keep_for_a_lease(worker, keys.isolating) end
  if call('EXISTS', keys.dead) == 1 then call('XTRIM', keys.dead, 'MINID', math.max(0, now - worker.dead_retention)) end
end

return {load = load, keep_for_a_lease = keep_for_a_lease, is_aborted = is_aborted, renew_leases = renew_leases,
  register = register}
