#!lua flags=allow-oom
-- Store a leased batch's description. Once `is_closed`, it can no longer be cancelled.
-- Returns {info, cancelled}, or nothing if the token no longer holds it.
local key, token, info, needs_input, is_closed = take(), take(), take(), take() == '1', take() == '1'
local owner = take()

local holder, input, cancelled = unpack(call('HMGET', key, 'token', 'input', 'cancelled'))
if holder ~= token then return false end
call('HSET', key, 'info', info)
if is_closed then
  call('HSET', key, 'closed', 1)
  require('ledger').make_due(owner, key)
end
if input and not needs_input then
  call('HDEL', key, 'input')
  require('ledger').make_due(owner, input)
  -- The last reader gives the file its own expiry back, which may have passed.
  local expires = call('HGET', input, 'expires')
  if expires and call('HINCRBY', input, 'readers', -1) <= 0 then
    if tonumber(expires) > now then call('PEXPIREAT', input, expires) else call('UNLINK', input) end
  end
end
return {info, cancelled}
