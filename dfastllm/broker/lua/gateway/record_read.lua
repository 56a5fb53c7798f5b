#!lua flags=no-writes
-- Return a file's or a batch's {info, cancelled}, if it is there.
local expires, info, cancelled = unpack(call('HMGET', take(), 'expires', 'info', 'cancelled'))
return tonumber(expires or 0) > now and {info, cancelled}
