#!lua flags=allow-oom
-- Delete the dead letters that are listed, and return a page of those after `cursor`.
local cursor, count = take(), take_number()
while has_more() do call('XDEL', dead_key, take()) end
return count > 0 and call('XRANGE', dead_key, '(' .. cursor, '+', 'COUNT', count) or {}
