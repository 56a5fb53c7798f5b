-- The queue's load, at a cost that does not depend on the number of workers.
local jobs, keys, requests, subqueues = require('jobs'), require('keys'), require('requests'), require('subqueues')

local function first_after(priority, entry)
  return (call('XRANGE', keys.requests(priority), entry and '(' .. entry or '-', '+', 'COUNT', '1')[1] or {})[1]
end

local function oldest_in(priority, name)
  local entries = call('LRANGE', keys.subqueue(priority, name), '0', '7')
  for _, entry in ipairs(entries) do
    if call('XRANGE', keys.requests(priority), entry, entry)[1] then return entry end
  end
  return entries[8] and first_after(priority, entries[8])  -- none behind these can be older
end

local function longest_wait(priority, held_jobs)
  local since = now
  local function note(entry) since = entry and math.min(since, requests.entry_time(entry)) or since end
  local lapsed = requests.next_lapsed(priority)
  note(lapsed and call('HGET', keys.state(lapsed), 'entry'))
  note(first_after(priority, call('HGET', keys.queue, 'indexed:' .. priority)))
  for _, name in ipairs(subqueues.first_page(priority)) do
    note(oldest_in(priority, name))
    local job = subqueues.parse(name).job
    held_jobs[job] = call('HEXISTS', keys.job(job), 'held') == 1 or nil
  end
  return now - since
end

-- Returns {{waiting, running, oldest wait in ms, unsent} for each priority, dead letters, held jobs,
-- unreplicated submits}.
local function measure()
  local backlogs, unsent, held_jobs, num_held = {}, jobs.unsent_rows(), {}, 0
  for priority = 0, 9 do
    local length = call('XLEN', keys.requests(priority))
    local running = length > 0 and call('ZCOUNT', keys.leases(priority), '(' .. now_text, '+inf') or 0
    local waiting = math.max(0, length - running)
    local wait = waiting > 0 and longest_wait(priority, held_jobs) or 0
    backlogs[priority + 1] = {waiting, running, wait, unsent[priority] or 0}
  end
  for _ in pairs(held_jobs) do num_held = num_held + 1 end
  return {backlogs, call('XLEN', keys.dead), num_held, tonumber(call('GET', keys.unreplicated) or 0)}
end

return {measure = measure}
