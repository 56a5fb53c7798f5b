#!lua flags=allow-oom
-- Delete a file. While a batch has yet to read it, it is only hidden.
local key, index, id, owner = take(), take(), take(), take()

require('ledger').make_due(owner, key)
call('ZREM', index, id)
if tonumber(call('HGET', key, 'readers') or 0) > 0 then
  call('HSET', key, 'expires', now)
else
  call('UNLINK', key)
end
return 1
