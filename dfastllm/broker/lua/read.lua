#!lua flags=no-writes
-- Read many replies at once, each after a cursor; the cursor 'end' asks only for the terminal
-- event. Returns the number of live workers, and {status, entries} for each reply, or for as many as
-- it takes to pass `max_bytes`. The status 'due' asks for settle.lua.
local keys = require('keys')

local OPEN, UNKNOWN, LOST = {'open', {}}, {'unknown', {}}, {'lost', {}}
local max_entries, max_bytes = take(), take_number()

-- Most looks are at requests that simply go on, so one command rules out all their aborts.
local has_aborts
local function may_be_aborted()
  if has_aborts == nil then
    local abort_keys = {}
    for i = 3, #ARGV, 2 do abort_keys[#abort_keys + 1] = keys.abort(ARGV[i]) end
    has_aborts = call('EXISTS', unpack(abort_keys)) > 0
  end
  return has_aborts
end

local function is_due(id)
  local requests = require('requests')
  local state = requests.load(id)
  return (requests.is_aborted(state) or requests.has_expired(state)) and not requests.is_held(state)
end

local function read(id, cursor)
  local state = redis.pcall('HMGET', keys.state(id), 'entry', 'terminal', 'deadline', 'reply')
  local entry, terminal, deadline, reply = state[1], state[2], state[3], state[4]
  if not entry then return UNKNOWN end
  local may_be_due = not terminal and (may_be_aborted() or deadline and tonumber(deadline) <= now)
  if may_be_due and is_due(id) then return {'due', {}} end
  if terminal == 'unwritable' then return {'unwritable', {}} end
  if cursor == 'end' and not terminal then return OPEN end

  local first = cursor == 'end' and terminal or cursor
  local entries = redis.pcall('XRANGE', reply or keys.reply(id), first, terminal or '+', 'COUNT', max_entries)
  if entries.err then return OPEN end  -- not a stream: its claim will fail it
  if cursor ~= 'end' and cursor ~= '-' then
    local seen = table.remove(entries, 1)
    if not seen or seen[1] ~= cursor then return LOST end
  end
  if #entries == 0 then return terminal and LOST or OPEN end
  for _, each in ipairs(entries) do
    for i = 2, #each[2], 2 do max_bytes = max_bytes - #each[2][i] end
  end
  return {'open', entries}
end

local replies = {}
while has_more() and max_bytes > 0 do replies[#replies + 1] = read(take(), take()) end
-- As fleet.count does. Loading that module would add a tenth to a short call.
return {call('ZCOUNT', keys.workers, now_text, '+inf'), replies}
