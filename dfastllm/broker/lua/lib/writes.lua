-- Writes by the worker that holds a request. Each is {id, token, seq, signature, chunks, has
-- result, action, ...}, and its progress and result are the script's next arguments. The signature
-- is that of its log, or false if it adds nothing to that.
--
-- Writes are numbered, so a repeated one is skipped; after a gap, Redis has lost the one before.
-- Repeated, a last write finds the token gone and does nothing.
--
-- A stream has a write for each step, so this is most of what it costs Redis. `pending` gathers
-- what is done once for all of a call's writes.
local keys = require('keys')

local LOST, WRITTEN, ABORTED, PUT_BACK = 0, 1, 2, 3
local MOST_ARGUMENTS = 4000  -- Lua's unpack fails at 8,000

local function add_chunks(reply, id, chunks)
  for i = 1, #chunks do redis.pcall('XADD', reply, '*', 'type', 'chunk', 'id', id, 'data', chunks[i]) end
end

-- Save a piece of a request's log together with the chunks that it explains.
local function save_request(pending, id, token, seq, progress, chunks)
  local key = keys.state(id)
  local holder, saved, own_reply, first_chunk = unpack(call('HMGET', key, 'token', 'seq', 'reply', 'first_chunk'))
  saved = tonumber(saved or 0)
  if holder ~= token or seq > saved + 1 then return LOST end
  if seq <= saved then return WRITTEN end
  if #chunks > 0 then
    local reply = keys.reply(id)
    add_chunks(own_reply or reply, id, chunks)
    if not first_chunk then call('HSET', key, 'first_chunk', now_text) end
    pending.channels[#pending.channels + 1] = reply
  end
  if progress ~= '' then
    call('APPEND', keys.progress(id), progress)
    pending.headroom:add(#progress)
  end
  call('HSET', key, 'seq', string.format('%d', seq))
  return WRITTEN
end

-- Nobody has seen a row's tokens, so when memory is short its log may stop for this attempt.
local function save_row(pending, id, token, seq, progress, _, signature)
  local key = keys.state(id)
  local holder, saved, unlogged = unpack(call('HMGET', key, 'token', 'seq', 'unlogged'))
  saved = tonumber(saved or 0)
  if holder ~= token or seq > saved + 1 then return LOST end
  if seq <= saved then return WRITTEN end
  if unlogged or pending.headroom:is_tight() then
    call('HSET', key, 'unlogged', '1')
  elseif progress ~= '' then
    call('APPEND', keys.progress(id), progress)
    pending.headroom:add(#progress)
  end
  -- A worker of 0.2 signs nothing, so the signature names the last write that it covers.
  call('HSET', key, 'seq', string.format('%d', seq), 'signed', string.format('%s %d', signature or '', seq))
  return WRITTEN
end

-- Returns what `endings` needs of a request's state, if the write may end it.
local function load_for_ending(id, job, row, token, seq)
  local holder, saved, priority, entry, fingerprint, size_or_retention, reply = unpack(call('HMGET', keys.state(id),
    'token', 'seq', 'priority', 'entry', 'fingerprint', unpack(job and {'size'} or {'retention', 'reply'})))
  if holder ~= token or seq > tonumber(saved or 0) + 1 then return nil end
  return {id = id, job = job, row = row, priority = priority, entry = entry, fingerprint = fingerprint,
    [job and 'size' or 'retention'] = size_or_retention, reply = reply}
end

local function finish(pending, state, chunks, data, status, class, message)
  if state.job and status ~= 'aborted' then
    -- A failed row keeps its payload. A completed one frees that, and its place in stream and sub-queue.
    local freed = message and -#message
      or 40 + (state.size or #((require('requests').fields(state) or {}).payload or ''))
    if not pending.headroom:admit_result(state, #data - freed) then
      require('deferral').defer_row(pending.worker, state)
      return PUT_BACK
    end
  end
  if #chunks > 0 then add_chunks(state.reply or keys.reply(state.id), state.id, chunks) end
  local event = class and {'data', data, 'error', class, 'message', message} or {'data', data}
  pending.endings[#pending.endings + 1] = {state, status, event}
  return WRITTEN
end

local function apply(pending, number, id, token, seq, signature, chunks, has_result, action, ...)
  local progress = signature and take() or ''
  local data = has_result and take()
  local colon = string.find(id, ':', 1, true)
  local job, save = colon and string.sub(id, 1, colon - 1), colon and save_row or save_request
  if action == 'save' then
    local receipt = save(pending, id, token, seq, progress, chunks, signature)
    if receipt == LOST then return LOST end
    if job then return require('caller').is_aborted(job) and ABORTED or WRITTEN end
    pending.abort_keys[#pending.abort_keys + 1], pending.numbers[#pending.numbers + 1] = keys.abort(id), number
    return WRITTEN
  elseif action == 'release' or action == 'decline' then
    if action == 'release' and progress ~= '' then save(pending, id, token, seq, progress, chunks, signature) end
    local state = require('requests').load(id)
    if not state or state.token ~= token then return LOST end
    if action == 'decline' then
      return require('deferral').decline(pending.worker, pending.headroom, state, ...) and PUT_BACK or WRITTEN
    end
    require('deferral').release(pending.worker, state, ...)
    return WRITTEN
  end
  local state = load_for_ending(id, job, colon and string.sub(id, colon + 1), token, seq)
  return state and finish(pending, state, chunks, data, action, ...) or LOST
end

local function apply_all(worker, headroom, writes)
  local pending = {worker = worker, headroom = headroom, endings = {}, channels = {}, abort_keys = {}, numbers = {}}
  local receipts = {}
  for i, write in ipairs(writes) do receipts[i] = apply(pending, i, unpack(write)) end
  local num_saved = #pending.abort_keys
  if num_saved > MOST_ARGUMENTS or (num_saved > 0 and call('EXISTS', unpack(pending.abort_keys)) > 0) then
    for i, key in ipairs(pending.abort_keys) do
      if call('EXISTS', key) == 1 then receipts[pending.numbers[i]] = ABORTED end
    end
  end
  if #pending.endings > 0 then require('endings').finish_all(pending.endings, pending.channels) end
  if #pending.channels > 0 then require('channels').notify_all(pending.channels) end
  return receipts
end

return {apply_all = apply_all}
