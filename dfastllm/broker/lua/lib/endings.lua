-- Ending requests.
local channels, keys, requests = require('channels'), require('keys'), require('requests')

local function stop_waiting(state)
  if state.waiting then
    call('HINCRBY', keys.queue, 'waiting:' .. state.priority, '-1')
    call('HDEL', keys.state(state.id), 'waiting')
    state.waiting = nil
  end
end

local function dead_letter(state, fields, reason, retention)
  local letter = {'id', state.id, 'priority', state.priority, 'reason', reason}
  put(letter, 'payload', fields and fields.payload)
  put(letter, 'unset', fields and fields.unset)
  call('XADD', keys.dead, '*', unpack(letter))
  -- Older letters may be owed more time than this one. Heartbeats trim them.
  if call('PTTL', keys.dead) < retention then call('PEXPIRE', keys.dead, retention) end
end

-- Write the results of some of a job's rows, and return how many there were of each status.
local function finish_rows(batch, job, endings)
  local rows, numbers, counts, results_at = require('rows'), {}, {}, keys.results(job)
  for i, ending in ipairs(endings) do numbers[i] = ending[1].row end
  for i, value in ipairs(rows.load(job, numbers)) do
    local state, status, event = unpack(endings[i])
    local row_status, digest = rows.parse(value)
    local fields = not (state.size and status == 'completed') and requests.fields(state)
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
  if pending == 0 then require('rows').update_job_expiry(job) end
  channels.notify(keys.results(job))
end

local function finish_request(batch, state, status, event)
  local reply, expiry = state.reply or keys.reply(state.id), string.format('%d', now + state.retention)
  local terminal = redis.pcall('XADD', reply, '*', 'type', status, 'id', state.id, unpack(event))
  if type(terminal) == 'string' then
    call('PEXPIREAT', reply, expiry)
  else
    dead_letter(state, requests.fields(state), 'its reply key is not a stream', tonumber(state.retention))
    terminal = 'unwritable'
  end
  stop_waiting(state)
  call('HSET', keys.state(state.id), 'terminal', terminal)
  call('HDEL', keys.state(state.id), 'token')
  call('PEXPIREAT', keys.state(state.id), expiry)
  batch:add('DEL', '', keys.abort(state.id))
  channels.notify(keys.reply(state.id))
end

-- Write the one terminal event of each {state, status, event}. An event is a flat list of fields.
local function finish_all(endings)
  local batch, by_job, counts, priorities = require('batch').new(), {}, {}, {}
  for _, ending in ipairs(endings) do
    local state, status, event = unpack(ending)
    put(event, 'fingerprint', state.fingerprint)
    if state.job then
      by_job[state.job] = by_job[state.job] or {}
      table.insert(by_job[state.job], ending)
    else
      finish_request(batch, state, status, event)
    end
  end
  for job, of_job in pairs(by_job) do counts[job] = finish_rows(batch, job, of_job) end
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

local function finish(state, status, event) finish_all({{state, status, event}}) end

local function fail(state, class, message, data)
  local event = {'error', class, 'message', message}
  put(event, 'data', data)
  finish(state, 'failed', event)
end

-- The reader builds the partial answer from the request and its log.
local function finish_aborted(state)
  local event = {'attempts', state.attempts or 1}
  put(event, 'progress', call('GET', keys.progress(state.id)))
  put(event, 'request', not state.job and (requests.fields(state) or {}).payload)
  finish(state, 'aborted', event)
end

-- End a request that no worker holds, if it is aborted or expired. Returns whether it ended.
local function settle_unheld(state)
  if requests.is_held(state) then return false end
  if requests.is_aborted(state) then
    finish_aborted(state)
  elseif requests.has_expired(state) then
    local cause = require('roster').count() == 0 and ': no worker serves this queue' or ''
    fail(state, 'TimeoutError', 'the request expired before a worker started it' .. cause)
  else
    return false
  end
  return true
end

local function notify_holder(state)
  if state.token and state.worker then channels.notify(keys.worker(state.worker) .. ':abort') end
end

local function give_up(state, cause, dead_retention)
  local message = string.format('given up after %d attempts: %s', state.attempts, cause)
  dead_letter(state, requests.fields(state), message, dead_retention)
  fail(state, 'GenerationError', message)
end

return {stop_waiting = stop_waiting, dead_letter = dead_letter, finish_all = finish_all, finish = finish,
  fail = fail, finish_aborted = finish_aborted, settle_unheld = settle_unheld, notify_holder = notify_holder,
  give_up = give_up}
