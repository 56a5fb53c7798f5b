#!lua flags=allow-oom
-- Count a submit that no replica has confirmed. The count ends ten minutes after the last one.
local keys = require('keys')
call('INCR', keys.unreplicated)
call('EXPIRE', keys.unreplicated, '600')
