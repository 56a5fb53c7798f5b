#!lua flags=allow-oom
-- Store a chunk of a file that is not yet published. It expires unless the next follows in time.
-- Returns {'ok'}, {'lost'} if the chunk before it is gone, or {'memory', used, limit}.
local key, number, data, ttl_ms, memory_share = take(), take_number(), take(), take(), take_number()

if call('HEXISTS', key, 'info') == 1 then return {'ok'} end
if number > 0 and call('HEXISTS', key, number - 1) == 0 then return {'lost'} end
if memory_share then
  local used, limit = require('memory').pressure(memory_share)
  if used then return {'memory', used, limit} end
end
call('HSET', key, number, data)
call('PEXPIRE', key, ttl_ms)
return {'ok'}
