-- The workers that live.
local keys = require('keys')

local function count() return call('ZCOUNT', keys.workers, now_text, '+inf') end

-- Its cost grows with the fleet, so no worker calls it as a matter of course.
local function descriptions()
  local found = {}
  for _, id in ipairs(call('ZRANGE', keys.workers, now, '+inf', 'BYSCORE')) do
    found[#found + 1] = call('HGET', keys.worker(id), 'info') or nil
  end
  return found
end

return {count = count, descriptions = descriptions}
