#!lua flags=no-writes
-- Scan one page of the server's keys. Return the next cursor, and the names of the queues that have
-- a key whose last part matches a pattern.
local cursor, pattern = take(), take()

local page = call('SCAN', cursor, 'MATCH', 'dfastllm:{*}:' .. pattern, 'COUNT', 2000)
local names, is_seen = {}, {}
for _, key in ipairs(page[2]) do
  local name = string.match(key, '^dfastllm:{([%w_.%-]+)}:')
  if name and #name <= 128 and not is_seen[name] then
    is_seen[name] = true
    names[#names + 1] = name
  end
end
return {page[1], names}
