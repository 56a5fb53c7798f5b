#!lua flags=no-writes
-- Scan one page of the jobs. Return the next cursor, and each job's id and status.
local jobs, keys = require('jobs'), require('keys')

local page, found = call('ZSCAN', keys.jobs, take(), 'COUNT', 100), {}
for i = 1, #page[2], 2 do
  local status = jobs.status(page[2][i])
  if status then found[#found + 1] = {page[2][i], status} end
end
return {page[1], found}
