#!lua flags=no-writes
-- Return a page of the dead letters after a cursor.
local keys = require('keys')
return call('XRANGE', keys.dead, '(' .. take(), '+', 'COUNT', take())
