#!lua flags=no-writes
-- Describe the queue: {waiting, running, oldest wait in ms, unsent} for each priority, the live workers,
-- the newest jobs and the number of dead letters.
local backlogs, unsent = {}, unsent_rows()
for priority = 0, 9 do
  local running = call('ZCOUNT', leases_key(priority), now + 1, '+inf')
  local lapsed = next_lapsed(priority)
  local oldest = lapsed and call('HGET', state_key(lapsed), 'entry') or (next_new(priority) or {})[1]
  local waiting = math.max(0, call('XLEN', requests_key(priority)) - running)
  backlogs[priority + 1] = {waiting, running, oldest and now - entry_time(oldest) or 0, unsent[priority] or 0}
end

local jobs = call('ZRANGE', jobs_key, '+inf', now, 'BYSCORE', 'REV', 'LIMIT', 0, 50)
return {backlogs, worker_descriptions(), jobs, call('XLEN', dead_key)}
