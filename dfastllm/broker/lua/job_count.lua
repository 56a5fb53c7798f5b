#!lua flags=allow-oom
-- Count the duplicates of some of the rows that have ended since the last call. Returns whether
-- there may be more.
local keys, rows = require('keys'), require('rows')

local job, max_bytes = take(), take_number()
local PAGE, MAX_PAGES = 16, 32

local cursor = call('HGET', keys.job(job), 'counted_to') or '0'
for _ = 1, MAX_PAGES do
  local entries = call('XRANGE', keys.results(job), '(' .. cursor, '+', 'COUNT', PAGE)
  if #entries == 0 then return false end
  for _, entry in ipairs(entries) do
    local result = as_table(entry[2])
    if not result.original then rows.count_duplicates(job, result.row, 0) end
    cursor, max_bytes = entry[1], max_bytes - #(result.data or '') - #(result.request or '') - #(result.meta or '')
  end
  call('HSET', keys.job(job), 'counted_to', cursor)
  if max_bytes < 0 then break end
end
return true
