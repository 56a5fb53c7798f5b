#!lua flags=allow-oom
-- Look at up to `count` ids of an index, behind the id `after`, and drop those that have expired.
-- Returns the last id looked at, or nothing at the end, and {info, cancelled} for each that lives.
local index, after, newest_first, count = take(), take(), take() == '1', take_number()

local from = after ~= '' and '(' .. after
local ids = newest_first and call('ZRANGE', index, from or '+', '-', 'BYLEX', 'REV', 'LIMIT', 0, count)
  or call('ZRANGE', index, from or '-', '+', 'BYLEX', 'LIMIT', 0, count)
local records = {}
for _, id in ipairs(ids) do
  local expires, info, cancelled = unpack(call('HMGET', index .. ':' .. id, 'expires', 'info', 'cancelled'))
  if tonumber(expires or 0) > now then
    records[#records + 1] = {info, cancelled}
  else
    call('ZREM', index, id)
  end
end
return {ids[count] or false, records}
