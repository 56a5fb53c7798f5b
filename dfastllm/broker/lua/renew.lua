#!lua flags=allow-oom
-- Extend leases. Returns 1 for each request that its token still holds, else 0.
local lease_ms = take_number()

local held = {}
while has_more() do
  local id, token = take(), take()
  local holder, priority = unpack(call('HMGET', state_key(id), 'token', 'priority'))
  if holder == token then call('ZADD', leases_key(priority), now + lease_ms, id) end
  held[#held + 1] = holder == token and 1 or 0
end
return held
