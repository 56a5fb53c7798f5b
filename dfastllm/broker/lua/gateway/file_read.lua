#!lua flags=allow-oom
-- Return a chunk of a file, if it is there.
local key, number = take(), take()
return call('HGET', key, number)
