#!lua flags=no-writes
-- Measure some of a job's results, behind the entry `after`.
-- Returns {the last entry measured, their bytes, whether that was all}.
local results, after = require('keys').results(take()), take()
local PAGE, MOST_PAGES, MOST_BYTES = 8, 64, 1024 * 1024
local ENTRY_BYTES = 64  -- Redis's own, in the stream and in the job's hash of rows

local bytes = 0
for _ = 1, MOST_PAGES do
  local entries = call('XRANGE', results, '(' .. after, '+', 'COUNT', PAGE)
  for _, entry in ipairs(entries) do
    after, bytes = entry[1], bytes + ENTRY_BYTES
    for _, value in ipairs(entry[2]) do bytes = bytes + #value end
  end
  if #entries < PAGE then return {after, bytes, 1} end
  if bytes >= MOST_BYTES then break end
end
return {after, bytes, 0}
