-- Its cost grows with the fleet, so no worker calls it as a matter of course.
local function worker_descriptions()
  local found = {}
  for _, worker in ipairs(call('ZRANGE', workers_key, now, '+inf', 'BYSCORE')) do
    found[#found + 1] = call('HGET', worker_key(worker), 'info') or nil
  end
  return found
end
