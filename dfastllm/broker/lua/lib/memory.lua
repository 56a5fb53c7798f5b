-- How full Redis is.

-- Returns the bytes that count against maxmemory, and that limit or 0; nothing if INFO is hidden.
local function usage()
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then return nil end
  local function field(name)
    local _, at = string.find(info, '\n' .. name .. ':', 1, true)
    return at and tonumber(string.match(info, '^%d+', at + 1))
  end
  local used, limit = field('used_memory'), field('maxmemory')
  if used and limit then return used - (field('mem_not_counted_for_evict') or 0), limit end
end

-- Returns bytes used and the limit, if a share of the limit is reached.
local function pressure(share)
  local used, limit = usage()
  if used and limit > 0 and used >= share * limit then return used, limit end
end

return {usage = usage, pressure = pressure}
