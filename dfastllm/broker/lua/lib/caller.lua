-- The worker that is calling: its settings, and what Redis knows of it. It has a `fingerprint` and
-- a `kind` only while it is registered.
local keys = require('keys')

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

return {load = load, keep_for_a_lease = keep_for_a_lease}
