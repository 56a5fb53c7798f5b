#!lua flags=allow-oom
-- Delete a dead letter.
local keys = require('keys')
call('XDEL', keys.dead, take())
