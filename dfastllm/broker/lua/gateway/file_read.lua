#!lua flags=no-writes
-- Return a chunk of a file, if it is there.
local key, number = take(), take()
return call('HGET', key, number)
