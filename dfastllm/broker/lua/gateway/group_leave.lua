#!lua flags=allow-oom
-- Leave a request group that was 'answered', that 'failed', or that its caller has 'abandoned'.
-- Returns 'first' if this is its first answer, 'unwanted' if the caller should abort it, or else
-- 'shared'. The key forgets a group before that abort, so a retry either joins in time to keep it
-- alive or starts another, and never reads a truncated one.
local key, group, caller, ending, ttl_ms = take(), take(), take(), take(), take()
local owner = take()

if call('HGET', key, 'run') ~= group then return ending == 'answered' and 'first' or 'unwanted' end
call('HDEL', key, 'caller:' .. caller)
if ending == 'answered' then
  if call('HSETNX', key, 'answered', caller) == 1 then call('PEXPIRE', key, ttl_ms) end
  return call('HGET', key, 'answered') == caller and 'first' or 'shared'
end
if ending == 'abandoned' then
  for field, value in pairs(as_table(call('HGETALL', key))) do
    local is_waiting = string.match(field, '^caller:') and tonumber(value) > now
    if is_waiting or field == 'answered' then return 'shared' end
  end
end
call('DEL', key)
require('ledger').make_due(owner, key)
return 'unwanted'
