-- Writing terminal events.
local keys = require('keys')

local function finish_request(batch, state, status, event)
  local key, expiry = keys.state(state.id), string.format('%d', now + state.retention)
  local reply = state.reply or keys.reply(state.id)
  local terminal = redis.pcall('XADD', reply, '*', 'type', status, 'id', state.id, unpack(event))
  if type(terminal) == 'string' then
    call('PEXPIREAT', reply, expiry)
  else
    local fields = require('requests').fields(state)
    require('failures').dead_letter(state, fields, 'its reply key is not a stream', tonumber(state.retention))
    terminal = 'unwritable'
  end
  if state.waiting then call('HINCRBY', keys.queue, 'waiting:' .. state.priority, '-1') end
  call('HSET', key, 'terminal', terminal, 'token', '')
  call('PEXPIREAT', key, expiry)
  batch:add('DEL', '', keys.abort(state.id))
end

-- Write the results of some of a job's rows, and return how many there were of each status.
local function finish_rows(batch, job, endings)
  local rows, numbers, counts, results_at = require('rows'), {}, {}, keys.results(job)
  for i, ending in ipairs(endings) do numbers[i] = ending[1].row end
  for i, value in ipairs(rows.load(job, numbers)) do
    local state, status, event = unpack(endings[i])
    local row_status, digest = rows.parse(value)
    local fields = not (state.size and status == 'completed') and require('requests').fields(state)
    if fields then
      put(event, 'meta', fields.meta)
      put(event, 'request', status ~= 'completed' and fields.payload)  -- for a retry
    end
    if row_status == 'pending' then
      local result = call('XADD', results_at, '*', 'type', status, 'row', state.row, unpack(event))
      rows.store(batch, job, state.row, status, digest, state.priority, result)
      counts[status] = (counts[status] or 0) + 1
    end
    batch:add('DEL', '', keys.state(state.id))
  end
  return counts
end

local function count_finished(job, counts)
  local total = 0
  for status, count in pairs(counts) do
    call('HINCRBY', keys.job(job), status, string.format('%d', count))
    total = total + count
  end
  if total == 0 then return end
  local pending = call('HINCRBY', keys.job(job), 'pending', string.format('%d', -total))
  if pending == 0 then require('jobs').update_expiry(job) end
end

-- Write the one terminal event of each {state, status, event}, where an event is a flat list of
-- fields. The channels on which the caller must announce them are added to `channels`.
local function finish_all(endings, channels)
  local batch, by_job, counts, priorities = require('batch').new(), {}, {}, {}
  for _, ending in ipairs(endings) do
    local state, status, event = unpack(ending)
    put(event, 'fingerprint', state.fingerprint)
    if state.job then
      by_job[state.job] = by_job[state.job] or {}
      table.insert(by_job[state.job], ending)
    else
      finish_request(batch, state, status, event)
      channels[#channels + 1] = keys.reply(state.id)
    end
  end
  for job, of_job in pairs(by_job) do
    counts[job], channels[#channels + 1] = finish_rows(batch, job, of_job), keys.results(job)
  end
  for _, ending in ipairs(endings) do
    local state = ending[1]
    batch:add('DEL', '', keys.progress(state.id))
    batch:add('ZREM', keys.leases(state.priority), state.id)
    batch:add('XDEL', keys.requests(state.priority), state.entry)
    priorities[state.priority] = true
  end
  batch:run()
  for job, by_status in pairs(counts) do count_finished(job, by_status) end
  for priority in pairs(priorities) do
    if call('XLEN', keys.requests(priority)) == 0 then require('subqueues').clear(priority) end
  end
end

local function finish(state, status, event)
  local channels = {}
  finish_all({{state, status, event}}, channels)
  require('channels').notify(channels[1])
end

return {finish_all = finish_all, finish = finish}
