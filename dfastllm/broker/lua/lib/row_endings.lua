-- What the end of some rows means for their job.
local keys, rows = require('keys'), require('rows')

-- Write the results of some of a job's rows, and return how many there were of each status.
local function write_results(batch, job, endings)
  local numbers, counts, results_at = {}, {}, keys.results(job)
  for i, ending in ipairs(endings) do numbers[i] = ending[1].row end
  for i, value in ipairs(rows.load(job, numbers)) do
    local state, status, event = unpack(endings[i])
    local row_status, digest = rows.parse(value)
    local fields = not (state.size and status == 'completed') and require('requests').fields(state)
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
  if pending == 0 then rows.update_job_expiry(job) end
end

return {write_results = write_results, count_finished = count_finished}
