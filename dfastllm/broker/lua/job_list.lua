#!lua flags=no-writes
-- Scan one page of the jobs. Return the next cursor, and each job's id and status.
--include job_status
local page, found = call('ZSCAN', jobs_key, take(), 'COUNT', 100), {}
for i = 1, #page[2], 2 do
  local status = job_status(page[2][i])
  if status then found[#found + 1] = {page[2][i], status} end
end
return {page[1], found}
