#!lua flags=allow-oom
-- Count submits that no replica has confirmed. The count ends ten minutes after the last one.
local keys = require('keys')
call('INCRBY', keys.unreplicated, take())
call('EXPIRE', keys.unreplicated, '600')
