#!lua flags=no-writes
-- Read many replies at once, each after a cursor; the cursor 'end' asks only for the terminal
-- event. Returns the number of live workers, and {status, entries} for each reply. The status
-- 'due' asks for settle.lua.
local keys, requests, roster = require('keys'), require('requests'), require('roster')

local max_entries = take_number()

local function read(id, cursor)
  local state = requests.load(id)
  if not state then return {'unknown', {}} end
  local must_end = not state.terminal and (requests.is_aborted(state) or requests.has_expired(state))
  if must_end and not requests.is_held(state) then return {'due', {}} end
  if state.terminal == 'unwritable' then return {'unwritable', {}} end
  if cursor == 'end' and not state.terminal then return {'open', {}} end

  local reply = state.reply or keys.reply(id)
  local first = cursor == 'end' and state.terminal or cursor
  local entries = redis.pcall('XRANGE', reply, first, state.terminal or '+', 'COUNT', max_entries)
  if entries.err then return {'open', {}} end  -- not a stream: its claim will fail it
  if cursor ~= 'end' and cursor ~= '-' then
    local seen = table.remove(entries, 1)
    if not seen or seen[1] ~= cursor then return {'lost', {}} end
  end
  return {state.terminal and #entries == 0 and 'lost' or 'open', entries}
end

local replies = {}
while has_more() do replies[#replies + 1] = read(take(), take()) end
return {roster.count(), replies}
