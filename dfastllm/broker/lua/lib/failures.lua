-- Ending a request that no worker has finished.
local endings, keys, requests = require('endings'), require('keys'), require('requests')

local function dead_letter(state, fields, reason, retention)
  local letter = {'id', state.id, 'priority', state.priority, 'reason', reason}
  put(letter, 'payload', fields and fields.payload)
  put(letter, 'unset', fields and fields.unset)
  call('XADD', keys.dead, '*', unpack(letter))
  -- Older letters may be owed more time than this one. Heartbeats trim them.
  if call('PTTL', keys.dead) < retention then call('PEXPIRE', keys.dead, retention) end
end

local function fail(state, class, message, data)
  local event = {'error', class, 'message', message}
  put(event, 'data', data)
  endings.finish(state, 'failed', event)
end

-- The reader builds the partial answer from the request and its log.
local function finish_aborted(state)
  local event = {'attempts', state.attempts or 1}
  local progress = call('GET', keys.progress(state.id))
  -- A log of version 3 has no text, and a client of 0.2 could not read it.
  put(event, 'progress', progress and progress:byte(2) ~= 3 and progress)
  put(event, 'request', not state.job and (requests.fields(state) or {}).payload)
  endings.finish(state, 'aborted', event)
end

-- End a request that no worker holds, if it is aborted or expired. Returns whether it ended.
local function settle_unheld(state)
  if requests.is_held(state) then return false end
  if requests.is_aborted(state) then
    finish_aborted(state)
  elseif requests.has_expired(state) then
    local cause = require('fleet').count() == 0 and ': no worker serves this queue' or ''
    fail(state, 'TimeoutError', 'the request expired before a worker started it' .. cause)
  else
    return false
  end
  return true
end

local function notify_holder(state)
  if state.token and state.worker then require('channels').notify(keys.worker(state.worker) .. ':abort') end
end

local function give_up(state, cause, dead_retention)
  local message = string.format('given up after %d attempts: %s', state.attempts, cause)
  dead_letter(state, requests.fields(state), message, dead_retention)
  fail(state, 'GenerationError', message)
end

return {dead_letter = dead_letter, fail = fail, finish_aborted = finish_aborted, settle_unheld = settle_unheld,
  notify_holder = notify_holder, give_up = give_up}
